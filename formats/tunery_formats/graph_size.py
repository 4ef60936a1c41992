"""Holds an ONNX graph to the limits, at the size that it has once its functions are inlined."""

import functools
from collections.abc import Iterable, Iterator

import onnx

from tunery_common.limits import Limits

_FunctionId = tuple[str, str, str]


def check_graph_size(model: onnx.ModelProto, name: str, limits: Limits) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    # A few functions that each call the next twice stand for billions of nodes.
    @functools.cache
    def count_call(function: _FunctionId, depth: int) -> int:
        defaults = _graphs_in(functions[function].attribute_proto)
        return count(functions[function].node, depth) + sum(
            count(g.node, depth + 1) for g in defaults
        )

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        limits.check("graph_nesting", depth, f"{name!r} nests graphs or functions too deeply")
        total = 0
        for node in nodes:
            called = node.domain, node.op_type, node.overload
            total += count_call(called, depth + 1) if called in functions else 1
            total += sum(count(graph.node, depth + 1) for graph in _graphs_in(node.attribute))
        return total

    total = count(model.graph.node, 0)
    limits.check("graph_nodes", total, f"{name!r} has {total:,} nodes")


def _graphs_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs
