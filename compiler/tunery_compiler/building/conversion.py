"""Turns a graph into a VM function. Kernel nodes become calls, and converters do the rest."""

import functools
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from tunery.arrays import Array
from tunery.errors import TuneryError, last_line, quoted
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.workloads import Shape, Workload
from tunery_compiler.operators import CONVERTERS
from tunery_compiler.operators.control_flow import Subgraph
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.frame import Node
from tunery_compiler.tensors.tensor import Tensor

_LONGEST_FUSION = 16  # In nodes.


@dataclass(frozen=True)
class KernelSignature:
    """Calls share a kernel if they agree in this."""

    workload: Workload
    inputs: tuple[Shape, ...]
    operands: tuple[Shape, ...]
    output: Shape


@dataclass(frozen=True, eq=False)
class Weights:
    """A parameter that is packed as the chosen kernel wants it."""

    signature: KernelSignature
    values: Array


@dataclass
class Conversion:
    b: Builder
    templates: dict[KernelSignature, str]
    _values: dict[ir.Value, Any] = field(default_factory=dict)  # Tensors, or lists of them.
    _halves: dict[ir.Value, Tensor] = field(default_factory=dict)  # As float16 kernels left them.
    _depths: dict[ir.Value, int] = field(default_factory=dict)

    def convert(self, graph: ir.Graph) -> list[Tensor]:
        b = self.b
        inputs = [b.input(nodes.shape(value), nodes.dtype(value)) for value in graph.inputs]
        results = [result.stored() for result in self._run(graph, *inputs)]
        b.flush_checks()
        return results

    def _run(self, graph: ir.Graph, *inputs: Tensor) -> list[Tensor]:
        self.b.require(len(inputs) == len(graph.inputs), "its body has another number of inputs")
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            self._keep(value, tensor)
        for node in graph:
            about = Node(node.op_type, nodes.sources_of(node), node.version or 0, len(node.outputs))
            with self.b.working_on(about):
                self._add(node)
        results = [self._value(value) for value in graph.outputs]
        if not all(isinstance(result, Tensor) for result in results):
            raise self.b.unsupported("a sequence among its results")
        return results

    def _add(self, node: ir.Node) -> None:
        try:
            if kernel := nodes.kernel_of(node):
                results = self._call_template(node, kernel)
            elif routine := nodes.routine_of(node):
                results = tuple(self.b.empty(nodes.shape(v), nodes.dtype(v)) for v in node.outputs)
                self.b.routine(routine, [*map(self._value, nodes.operands(node)), *results])
            else:
                results = self._call_converter(node)
            depth = 1 + max((self._depths.get(v, 0) for v in nodes.operands(node)), default=0)
            for value, result in zip(node.outputs, results, strict=False):
                if nodes.is_used(value):
                    self._keep(value, result, depth)
        except TuneryError:
            raise
        except Exception as error:
            raise TuneryError(
                "compiler_error",
                f"The compiler failed on {node.op_type} node {quoted(nodes.sources_of(node))} "
                f"({last_line(error)}).",
            ) from error

    def _call_template(self, node: ir.Node, kernel: nodes.Kernel) -> tuple[Tensor, ...]:
        b, values, count = self.b, nodes.operands(node), len(kernel.workload.input_shapes)
        shapes, shape = tuple(map(nodes.shape, values)), nodes.shape(node.outputs[0])
        signature = KernelSignature(kernel.workload, shapes[:count], shapes[count:], shape)
        name = f"tunery_{kernel.workload.operator}_{len(self.templates)}"
        dtype = kernel.workload.dtype
        arguments = [self._stored_as(dtype, value).register for value in values]
        if kernel.weights is not None:
            weights = kernel.weights.astype(dtype, copy=False)
            arguments.insert(count, b.parameter(Weights(signature, weights)))
        result = b.empty(shape, dtype)
        b.call(self.templates.setdefault(signature, name), [*arguments, result.register], [])
        if dtype == "float16":
            self._halves[node.outputs[0]] = result
        return (result.astype("float32"),)

    def _stored_as(self, dtype: str, value: ir.Value) -> Tensor:
        if dtype == "float16" and value in self._halves:
            return self._halves[value]
        tensor = self._value(value)
        if tensor.data is not None and tensor.dtype != dtype:
            return self.b.constant(tensor.data, dtype)
        return tensor.astype(dtype)

    def _call_converter(self, node: ir.Node) -> tuple[Any, ...]:
        inputs = [value and self._value(value) for value in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            name: self._subgraph(each.as_graph())
            if each.type == ir.AttributeType.GRAPH
            else each.value
            for name, each in node.attributes.items()
        }
        results = CONVERTERS[node.op_type].convert(self.b, *inputs, **attributes)
        return results if isinstance(results, tuple) else (results,)

    def _subgraph(self, graph: ir.Graph) -> Subgraph:
        for node in graph.all_nodes():
            for value in nodes.operands(node):
                for tensor in _tensors(self._values.get(value, [])):
                    if tensor.data is None:
                        tensor.stored()
        patterns = [nodes.pattern(value) for value in graph.inputs]
        return Subgraph(functools.partial(self._run, graph), patterns)

    def _value(self, value: ir.Value) -> Any:
        if value not in self._values:
            data = nodes.constant(value)
            assert data is not None
            self._values[value] = self.b.constant(data)
        return self._values[value]

    def _keep(self, value: ir.Value, result: Any, depth: int = 0) -> None:
        if isinstance(result, Tensor):
            result = self._as_inferred(value, result)
        for tensor in _tensors(result):
            if depth > _LONGEST_FUSION and tensor.data is None:
                tensor.stored()
            elif len(value.uses()) + value.is_graph_output() > 1:
                tensor.share()
        self._values[value] = result
        self._depths[value] = depth if depth <= _LONGEST_FUSION else 0

    def _as_inferred(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """The passes have relied on what ONNX's inference says."""
        assert value.dtype is None or tensor.dtype == nodes.dtype(value)
        if (pattern := nodes.pattern(value)) is None:
            return tensor
        self.b.require(len(pattern) == tensor.rank, "a result has another rank than ONNX infers")
        shape = [own if n is None else n for n, own in zip(pattern, tensor.shape, strict=True)]
        if all(map(s.is_same, shape, tensor.shape)):
            return tensor
        self.b.require_shape(tensor.shape, shape, "a result")
        return self.b.view(tensor, shape)


def _tensors(value: Tensor | list[Tensor]) -> list[Tensor]:
    return value if isinstance(value, list) else [value]
