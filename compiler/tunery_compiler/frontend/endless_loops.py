"""Refuses a Loop that cannot end, and limits the runs of a model with one that may not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tunery.arrays import Array
from tunery.errors import InputError, quoted, some
from tunery_common.limits import Limits, setting_of
from tunery_compiler.frontend.trip_counts import never_leaves_early, rounds_by_counter, trip_count
from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims

_HOPELESS_ROUNDS = 2**32  # Even empty ones would take half an hour.
_FEW_ROUNDS = 10_000  # So many are meant, however long each takes.
_PATIENCE = 60  # More rounds are taken as meant if their estimate is within so many limits.
# A slow core's, so that an estimate is seldom too short.
_NODE_S, _ELEMENTS_PER_S, _OPERATIONS_PER_S = 2e-6, 2e8, 5e9
_UPLOADED = "uploaded_loops"


class EndlessLoopError(InputError):
    """No other inputs or options are tried after it, since each try would take as long."""


@dataclass(frozen=True)
class LoopLimit:
    seconds: float  # For one run of the whole model.
    suspects: tuple[str, ...]  # The Loop nodes that may not end.
    sound: tuple[str, ...]  # Those that will.
    memory_bytes: int | None = None  # The compiler's cap.

    def exceeded(self, loops: Sequence[str], spent: str) -> EndlessLoopError:
        """`loops` are those that the run was in, the outermost first, if that is known."""
        if loops or len(self.suspects) == 1:
            *outer, inner = loops or self.suspects
            subject = f"Loop node {inner!r}" + f", inside {quoted(outer)}," * bool(outer)
        else:
            subject = f"One of the Loop nodes {some(list(map(repr, self.suspects)))}"
        return EndlessLoopError(
            "endless_loop",
            f"{subject} had not ended after {spent}, and may never end. Check its trip count and "
            "its condition. If they depend on the inputs, send inputs on which it ends. If it "
            f"just needs longer, the operator can raise {setting_of('loop_s')}.",
        )


def note_loops(graph: ir.Graph) -> None:
    """Before any is removed: ONNX Runtime also runs a loop whose results nothing reads."""
    graph.meta[_UPLOADED] = [_name(loop) for loop in _loops(graph)]


def refuse_endless_loops(graph: ir.Graph) -> None:
    """Also in a branch that verification would not take, where it would hang a server."""
    for loop in filter(never_leaves_early, _loops(graph)):
        if (count := trip_count(loop, {})) is not None and count >= _HOPELESS_ROUNDS:
            counted = "it has no trip count"
            if math.isfinite(count):
                counted = f"its trip count is {count:.3g}"
            raise EndlessLoopError(
                "endless_loop",
                f"Loop node {_name(loop)!r} would never end: its condition is always true, and "
                f"{counted}. Export the model with a condition or a count that ends the loop.",
            )


def loop_limit(graph: ir.Graph, inputs: Mapping[str, Array], limits: Limits) -> LoopLimit | None:
    """The time that the model's known work may take, and `loop_s` more. None if all loops end."""
    if not (uploaded := graph.meta.get(_UPLOADED)):
        return None
    estimate = _Estimate(inputs, _PATIENCE * limits.loop_s)
    seconds = limits.loop_s + estimate.of_graph(graph, 1)
    sound = estimate.counted - estimate.uncounted
    suspects = tuple(name for name in dict.fromkeys(uploaded) if name not in sound)
    if not suspects:
        return None
    return LoopLimit(seconds, suspects, tuple(sorted(sound)), limits.compiler_memory_bytes)


class _Estimate:
    """In seconds. A loop counts with one round if its rounds are unknown, or too many to mean."""

    def __init__(self, inputs: Mapping[str, Array], most_s: float) -> None:
        self._inputs, self._most_s = inputs, most_s
        self.counted, self.uncounted = set[str](), set[str]()

    def of_graph(self, graph: ir.Graph, runs: float) -> float:
        """Of all the `runs` that the loops around it make."""
        seconds = runs * 2 * _NODE_S
        for node in graph:
            if nodes.is_operator(node, "Loop"):
                seconds += self._of_loop(node, runs)
            elif inner := nodes.subgraphs(node):
                rounds = _sizes(nodes.operands(node)[-1])[0] if node.op_type == "Scan" else 1
                seconds += max(self.of_graph(each, runs * rounds) for each in inner)
            else:
                seconds += runs * _of_node(node)
        return seconds

    def _of_loop(self, loop: ir.Node, runs: float) -> float:
        body, count = nodes.attribute(loop, "body"), trip_count(loop, self._inputs)
        count = math.inf if count is None else max(count, 1)
        rounds = min(count, rounds_by_counter(loop, self._inputs))
        own_s = 2 * _NODE_S + sum(map(_of_node, body.all_nodes()))
        is_meant = runs * rounds <= _FEW_ROUNDS or runs * rounds * own_s <= self._most_s
        (self.counted if is_meant and rounds == count else self.uncounted).add(_name(loop))
        return self.of_graph(body, runs * rounds if is_meant else runs)


def _of_node(node: ir.Node) -> float:
    given = nodes.operands(node)
    results = sum(math.prod(_sizes(value)) for value in node.outputs)
    read = sum(math.prod(_sizes(value)) for value in given if value.const_value is None)
    depth = 0
    if nodes.is_operator(node, "MatMul", "MatMulInteger", "Gemm", "Einsum") and given:
        depth = _sizes(given[0])[-1]
    elif nodes.is_operator(node, "Conv", "ConvInteger", "ConvTranspose") and given[1:]:
        depth = math.prod(_sizes(given[1])[1:])
    return _NODE_S + (read + results) / _ELEMENTS_PER_S + 2 * depth * results / _OPERATIONS_PER_S


def _sizes(value: ir.Value) -> list[int]:
    known = [] if value.shape is None else nodes.known_sizes(value)
    return [1 if size is None else dims.typical(size) for size in known] or [1]


def _loops(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if nodes.is_operator(node, "Loop")]


def _name(loop: ir.Node) -> str:
    return nodes.sources_of(loop)[0]
