"""Turns a graph into a VM function. Kernel nodes become calls, and converters do the rest."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery.documents import InputTensor
from tunery.errors import TuneryError, last_line, quoted
from tunery_compiler.building.sizes import RunSizes
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import conditions_of
from tunery_compiler.graph.inference import element_pattern
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.operators.control_flow import Subgraph
from tunery_compiler.operators.elementwise import in_bfloat16
from tunery_compiler.operators.guards import GUARD, guard
from tunery_compiler.operators.registry import convert
from tunery_compiler.operators.sampling import ALIGN_REGIONS, align_regions
from tunery_compiler.operators.sequences import Items, Listed, as_packed
from tunery_compiler.operators.windows import unfold
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.branches import OpenRank, Result, choose, of_fixed_rank
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.instructions import Sizes
from tunery_compiler.tensors.tensor import Tensor
from tunery_compiler.workloads import Chain, Workload, dims
from tunery_compiler.workloads.chain import joined
from tunery_compiler.workloads.epilogue import RESIDUALS
from tunery_compiler.workloads.signature import Arguments, Signature, TensorType

_LONGEST_FUSION = 16  # In nodes.
_MOST_FORMS = 27  # Of one node, for the ranks that its inputs may have.
_ANY_SIZE = dims.named(dims.Symbol("any", 1))


@dataclass(frozen=True)
class KernelInstance:
    """A workload with its caller's shapes. Calls share a kernel if they agree in this."""

    workload: Workload
    signature: Signature
    chain: Chain | None = None  # That of which it is a layer.

    def is_called(self, selection: Mapping[Workload, Candidate]) -> bool:
        """A program has the calls of both a chain and its layers, and a build keeps one kind."""
        if isinstance(self.workload, Chain):
            return selection[self.workload].template.fuses_layers
        return self.chain is None or not selection[self.chain].template.fuses_layers


@dataclass(frozen=True, eq=False)
class Weights:
    """A parameter that is packed as the chosen kernel wants it."""

    kernel: KernelInstance
    position: int  # Among its constants.
    values: Array

    def packed(self, selection: Mapping[Workload, Candidate]) -> Array:
        """A kernel that is not called keeps its place among the parameters, but no weights."""
        if not self.kernel.is_called(selection):
            return np.zeros(1, self.values.dtype)
        return selection[self.kernel.workload].pack(self.values, self.position)


@dataclass
class Conversion:
    b: Builder
    templates: dict[KernelInstance, str]
    _values: dict[ir.Value, Any] = field(default_factory=dict)  # Results, or sequences.
    _depths: dict[ir.Value, int] = field(default_factory=dict)
    # Of the chains that have not ended yet.
    _layers: dict[ir.Node, tuple[Signature, Arguments[Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sizes = RunSizes(self.b)

    def convert(self, graph: ir.Graph, specs: Sequence[InputTensor]) -> list[Result]:
        patterns = ([n if isinstance(n, int) else None for n in spec.shape] for spec in specs)
        inputs = list(map(self.b.input, patterns, (spec.dtype for spec in specs)))
        self._sizes.check_inputs(specs, inputs)
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            self._sizes.bind(value, tensor)
        results = self._run(graph, *inputs)
        if not all(isinstance(result, Result) for result in results):
            raise self.b.unsupported("a sequence among its results")
        _store(results)
        return results

    def _run(self, graph: ir.Graph, *inputs: Tensor | Items) -> list[Any]:
        self.b.require(len(inputs) == len(graph.inputs), "its body has another number of inputs")
        conditions = self._sizes.check(conditions_of(graph))
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            self._keep(value, tensor)
        for node in graph:
            with self.b.working_on(nodes.described(node)):
                if nodes.is_own(node, nodes.MEASURE):
                    self._measure(*nodes.operands(node), *node.outputs)
                    conditions = self._sizes.check(conditions)
                else:
                    self._add(node)
        return [self._value(value) for value in graph.outputs]

    def _measure(self, given: ir.Value, named: ir.Value) -> None:
        tensor = self._value(given)
        self._sizes.bind(named, tensor)
        self._keep(named, tensor, self._depths.get(given, 0))

    def _add(self, node: ir.Node) -> None:
        if error := nodes.misfit_of(node):
            raise error
        used = [value for value in node.outputs if nodes.is_used(value)]
        depth = 1 + max((self._depths.get(v, 0) for v in nodes.operands(node)), default=0)
        with _blaming(node):
            for value, result in zip(used, self._in_every_form(node), strict=True):
                self._keep(value, result, depth)

    def _in_every_form(self, node: ir.Node) -> list[Any]:
        """Where its inputs' ranks depend on data, a node is written once for each."""
        held = {value: self._values.get(value) for value in nodes.operands(node)}
        opens = {value: each for value, each in held.items() if isinstance(each, OpenRank)}
        if not opens:
            return self._results(node, {})
        gives_tensors = not any(isinstance(v.type, ir.SequenceType) for v in node.outputs)
        if not gives_tensors or math.prod(len(each.forms) for each in opens.values()) > _MOST_FORMS:
            return self._results(node, {value: of_fixed_rank(o) for value, o in opens.items()})

        def body(forms: tuple[int, ...]) -> list[Any]:
            pairs = zip(opens.items(), forms, strict=True)
            with _blaming(node):
                return self._results(node, {value: o.in_form(form) for (value, o), form in pairs})

        self._store_inputs([node, *(n for g in nodes.subgraphs(node) for n in g.all_nodes())])
        cases = [
            (s.all_of(map(OpenRank.has, opens.values(), forms)), functools.partial(body, forms))
            for forms in itertools.product(*(each.forms for each in opens.values()))
        ]
        # Inference has checked none of the ranks, so a converter may stumble over one in any way.
        return choose(self.b, cases, may_fail=lambda _: True)

    def _results(self, node: ir.Node, given: dict[ir.Value, Tensor]) -> list[Any]:
        """Those that are used. `given` stands in for some of its inputs."""
        if kernel := nodes.kernel_of(node):
            results = self._call_template(node, kernel)
        elif routine := nodes.routine_of(node):
            results = self._empty_results(node)
            self.b.routine(routine, [*map(self._value, nodes.operands(node)), *results])
        elif nodes.is_own(node, nodes.SIZES):
            results = (self._listed_sizes(*node.outputs),)
        elif nodes.is_own(node, nodes.UNFOLD):
            data, sizes = map(self._value, nodes.operands(node))
            results = (unfold(self.b, data, sizes, **self._attributes(node)),)
        elif nodes.is_own(node, nodes.IN_BFLOAT16):
            results = (in_bfloat16(self.b, self._value(*nodes.operands(node))),)
        elif nodes.is_own(node, GUARD):
            data, holds = map(self._value, nodes.operands(node))
            results = (guard(self.b, data, holds, **self._attributes(node)),)
        elif nodes.is_own(node, ALIGN_REGIONS):
            data, regions, images = map(self._value, nodes.operands(node))
            with self.b.working_on(replace(self.b.node, operator="RoiAlign")):
                results = (align_regions(self.b, data, regions, images, **self._attributes(node)),)
        elif _is_open_reshape(node):  # The graph's conditions have all its checks.
            data, shape = self._value(nodes.operands(node)[0]), self._sizes.shape(*node.outputs)
            results = (self.b.view(data, shape),)
        else:
            inputs = [value and (given.get(value) or self._value(value)) for value in node.inputs]
            results = convert(self.b, inputs, self._attributes(node))
        return [r for r, value in zip(results, node.outputs, strict=False) if nodes.is_used(value)]

    def _call_template(self, node: ir.Node, kernel: nodes.KernelOp) -> tuple[Tensor, ...]:
        given, chain = nodes.arguments_of(node, kernel), nodes.chain_of(node)
        signature = nodes.signature_of(node, kernel).map(_without_names)
        instance = KernelInstance(
            kernel.workload, Signature(*signature.roles), chain.workload if chain else None
        )
        inputs = tuple(self._value(value).register for value in given.inputs)
        operands = tuple(self._value(value).register for value in given.operands)
        results = self._empty_results(node)
        sizes = [self._sizes[kernel.sizes[each]] for each in kernel.workload.symbols]
        outputs = tuple(each.register for each in results)
        arguments = Arguments(inputs, given.constants, operands, outputs)
        self._call(instance, arguments, self.b.slots_of(sizes))
        if chain:
            self._layers[node] = instance.signature, arguments
            if node is chain.members[-1]:
                self._call_chain(chain)
        return results

    def _call_chain(self, chain: nodes.ChainOp) -> None:
        signatures, arguments = zip(*map(self._layers.pop, chain.members), strict=True)
        instance = KernelInstance(chain.workload, Signature(*joined(signatures).roles))
        covered = [name for member in chain.members for name in nodes.sources_of(member)]
        self._call(instance, joined(arguments), (), covered)

    def _call(
        self,
        instance: KernelInstance,
        arguments: Arguments[Any],
        sizes: Sizes,
        covered: Iterable[str] = (),
    ) -> None:
        """`arguments` are registers, but for the constants, which are arrays."""
        name = f"tunery_{instance.workload.operator}_{len(self.templates)}"
        weights = (Weights(instance, *each) for each in enumerate(arguments.constants))
        registers = replace(arguments, constants=tuple(map(self.b.parameter, weights)))
        pairs = zip(instance.workload.epilogue.operands, registers.operands, strict=False)
        residuals = (each for kind, each in pairs if kind in RESIDUALS)
        in_place = next(((each, registers.outputs[0]) for each in residuals), None)
        name = self.templates.setdefault(instance, name)
        self.b.call(name, [*registers, *sizes], list(covered), in_place)

    def _empty_results(self, node: ir.Node) -> tuple[Tensor, ...]:
        return tuple(self.b.empty(self._sizes.shape(v), nodes.dtype(v)) for v in node.outputs)

    def _listed_sizes(self, value: ir.Value) -> Tensor:
        listed, shape = nodes.integers(value), nodes.fixed_shape(value)
        assert listed is not None
        sizes = [self._sizes[size] for size in listed.flat]
        return self.b.compute(shape, nodes.dtype(value), lambda i: s.pick(sizes, s.flat(i, shape)))

    def _attributes(self, node: ir.Node) -> dict[str, Any]:
        return {
            name: self._subgraph(each.as_graph())
            if each.type == ir.AttributeType.GRAPH
            else each.value
            for name, each in node.attributes.items()
        }

    def _subgraph(self, graph: ir.Graph) -> Subgraph:
        self._store_inputs(graph.all_nodes())
        patterns = [element_pattern(value) for value in graph.inputs]

        def run(*inputs: Tensor | Items) -> list[Result | Items]:
            with self._sizes.scoped():
                return self._run(graph, *inputs)

        return Subgraph(run, patterns)

    def _store_inputs(self, users: Iterable[ir.Node]) -> None:
        for node in users:
            for value in nodes.operands(node):
                held = self._values.get(value)
                if isinstance(held, Listed) and _packs(node):  # Once, and not in each round.
                    self._values[value] = as_packed(self.b, held)
                else:
                    _store(t for t in _tensors(held) if t.is_in_scope)

    def _value(self, value: ir.Value) -> Any:
        if value not in self._values:
            data = nodes.constant(value)
            assert data is not None
            self._values[value] = self.b.constant(data)
        return self._values[value]

    def _keep(self, value: ir.Value, result: Any, depth: int = 0) -> None:
        if isinstance(result, OpenRank) and (pattern := nodes.pattern(value)) is not None:
            is_shape = pattern == [None] and all(len(each) == 1 for each in result.forms.values())
            result = result if is_shape else result.of_rank(len(pattern))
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
        pairs = zip(nodes.known_sizes(value), tensor.shape, strict=True)
        shape = [own if size is None else self._sizes[size] for size, own in pairs]
        if all(map(s.is_same, shape, tensor.shape)):
            return tensor
        self.b.require_shape(tensor.shape, shape, "a result")
        return tensor.with_sizes(shape)


def _is_open_reshape(node: ir.Node) -> bool:
    values = (*nodes.operands(node)[:1], *node.outputs)
    is_open = all(map(nodes.has_shape, values)) and not all(map(nodes.is_fixed, values))
    return nodes.is_operator(node, *nodes.RESHAPING) and is_open and _has_settings(node)


def _has_settings(node: ir.Node) -> bool:
    return all(nodes.integers(value) is not None for value in nodes.operands(node)[1:])


def _without_names(tensor: TensorType) -> TensorType:
    """A kernel is told its open sizes, so calls share it whatever the graph calls those."""
    return TensorType(
        tuple(n if dims.is_fixed(n) else _ANY_SIZE for n in tensor.shape), tensor.dtype
    )


def _packs(node: ir.Node) -> bool:
    """Whether it reads a sequence at a position that only a run shows."""
    return nodes.is_operator(node, "SequenceAt") and nodes.constant(node.inputs[1]) is None


def _tensors(value: Result | Items | None) -> list[Tensor]:
    if isinstance(value, Listed):
        return value.tensors
    return [value] if isinstance(value, Tensor) else []


def _store(results: Iterable[Result]) -> None:
    for result in results:
        _ = result.register


@contextlib.contextmanager
def _blaming(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except TuneryError:
        raise
    except Exception as error:
        raise TuneryError(
            "compiler_error",
            f"The compiler failed on {node.op_type} node {quoted(nodes.sources_of(node))} "
            f"({last_line(error)}).",
        ) from error
