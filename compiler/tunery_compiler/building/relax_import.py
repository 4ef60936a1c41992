"""The graph as a Relax function. Kernel nodes become calls by name; TVM converts the others."""

import contextlib
import io
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tunery.arrays import Array
from tunery.errors import InputError, last_line, quoted, unsupported_operators
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.recurrence import GATES
from tunery_compiler.kernels.routine import Kind, Routine
from tunery_compiler.kernels.workloads import Shape, Workload

MAIN = "main"


@dataclass(frozen=True)
class KernelSignature:
    """Calls share a kernel if they agree in this."""

    workload: Workload
    inputs: tuple[Shape, ...]
    operands: tuple[Shape, ...]
    output: Shape


@dataclass
class Imported:
    """`main` takes the inputs and then `weights`. It fits whichever kernels tuning chooses."""

    module: Any = None
    kernels: dict[KernelSignature, str] = field(default_factory=dict)
    routines: dict[tuple[Routine, tuple[Kind, ...]], str] = field(default_factory=dict)
    weights: list[tuple[KernelSignature, Array]] = field(default_factory=list)
    # The source nodes of the variable that each graph node ends in, by the variable's name.
    sources: dict[str, list[str]] = field(default_factory=dict)


def check_operators(graph: ir.Graph) -> None:
    # A Dropout that loading has left may be in training mode, which TVM would ignore.
    known = {"If", *GATES, *onnx_frontend._get_convert_map()} - {"Dropout"}
    unknown: dict[str, list[str]] = defaultdict(list)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        # TVM ignores domains, and would take a custom operator for the standard one of its name.
        if (node.domain or node.op_type not in known) and not nodes.routine_of(node):
            unknown[f"{node.domain}.{node.op_type}".lstrip(".")] += nodes.sources_of(node)
    if unknown:
        raise unsupported_operators(unknown)


def import_graph(graph: ir.Graph) -> Imported:
    return _Importer(graph).run()


def rebuilt(function: Any, parameters: list[Any], body: Any) -> Any:
    changed = relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.BlockBuilder().normalize(changed)


def _kind(value: ir.Value) -> Kind:
    assert value.dtype is not None
    return nodes.shape(value), value.dtype.numpy().name


class _Importer:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._converter = onnx_frontend.ONNXGraphImporter({}, {})
        self._converter.opset = graph.opset_imports[""]
        self._builder = self._converter.bb
        self._parameters: list[Any] = []
        self._result = Imported()

    @property
    def _values(self) -> dict[str | None, Any]:
        return self._converter._nodes  # It replaces this table after each subgraph.

    def run(self) -> Imported:
        for position, value in enumerate(self._graph.inputs):
            kind = relax.TensorType(*_kind(value))
            self._values[value.name] = self._parameter(f"input{position}", kind)
        with self._builder.function(MAIN):
            for node in self._graph:
                if kernel := nodes.kernel_of(node):
                    self._values[node.outputs[0].name] = self._call(node, kernel)
                elif routine := nodes.routine_of(node):
                    self._call_routine(node, routine)
                else:
                    self._convert(node)
                self._name_results(node)
            outputs = relax.Tuple([self._tensor(value) for value in self._graph.outputs])
            self._builder.emit_func_output(outputs, self._parameters)
        self._result.module = self._builder.get()
        return self._result

    def _parameter(self, name: str, kind: Any) -> Any:
        self._parameters.append(relax.Var(name, kind))
        return self._parameters[-1]

    def _expression(self, value: ir.Value) -> Any:
        if value.name not in self._values:
            # Given a NumPy array, relax.const would narrow 64-bit types.
            data = tvm.runtime.tensor(np.asarray(nodes.constant(value), order="C"))
            self._values[value.name] = relax.const(data)
        return self._values[value.name]

    def _tensor(self, value: ir.Value) -> Any:
        expression = self._expression(value)
        if isinstance(expression.ty, relax.ShapeType):
            return self._builder.emit(relax.op.shape_to_tensor(expression))
        return expression

    def _call(self, node: ir.Node, kernel: nodes.Kernel) -> Any:
        values, result = nodes.operands(node), self._result
        count = len(kernel.workload.input_shapes)
        shapes = tuple(map(nodes.shape, values))
        signature = KernelSignature(
            kernel.workload, shapes[:count], shapes[count:], nodes.shape(node.outputs[0])
        )
        name = result.kernels.setdefault(
            signature, f"tunery_{kernel.workload.operator}_{len(result.kernels)}"
        )
        arguments = [self._tensor(value) for value in values]
        if kernel.weights is not None:
            flat = relax.TensorType(ndim=1, dtype="float32")
            arguments.insert(count, self._parameter(f"weights{len(result.weights)}", flat))
            result.weights.append((signature, kernel.weights))
        return relax.call_dps_packed(name, arguments, relax.TensorType(signature.output, "float32"))

    def _call_routine(self, node: ir.Node, routine: Routine) -> None:
        inputs = nodes.operands(node)
        signature = routine, tuple(map(_kind, (*inputs, *node.outputs)))
        known = self._result.routines
        name = known.setdefault(signature, f"tunery_{routine.name}_{len(known)}")
        kinds = [relax.TensorType(*_kind(output)) for output in node.outputs]
        call = relax.call_dps_packed(name, [self._tensor(value) for value in inputs], kinds)
        results = self._builder.emit(call)
        for position, output in enumerate(node.outputs):
            self._values[output.name] = results[position] if kinds[1:] else results

    def _convert(self, node: ir.Node) -> None:
        inner = [n for graph in nodes.subgraphs(node) for n in graph.all_nodes()]
        try:
            for value in (value for user in (node, *inner) for value in nodes.operands(user)):
                if value.const_value is not None:
                    self._expression(value)
            alone = onnx.GraphProto(node=[ir.serde.serialize_node(node)])
            with contextlib.redirect_stdout(io.StringIO()):  # It prints whole tensors on failure.
                self._converter._construct_nodes(alone)
        except Exception as error:
            raise InputError(
                "unsupported_operator",
                f"Tunery cannot compile this form of {node.op_type} "
                f"({quoted(nodes.sources_of(node))}): {last_line(error)}. Exporting the model "
                "with fixed shapes or a newer opset often gives a simpler form.",
            ) from error

    def _name_results(self, node: ir.Node) -> None:
        for output in node.outputs:
            expression = self._values.get(output.name)
            if isinstance(expression, relax.Call | relax.TupleGetItem):
                self._values[output.name] = expression = self._builder.emit(expression)
            if isinstance(expression, relax.Var):
                self._result.sources.setdefault(expression.name, nodes.sources_of(node))
