"""Finds all that the compiler lacks for a graph, so that one refusal names it all."""

from collections import defaultdict

import onnx_ir as ir

from tunery.errors import quoted, unsupported_operators
from tunery_compiler.frontend.expansions import EXPANSIONS
from tunery_compiler.frontend.inline_functions import RANDOM_OPERATORS, is_function
from tunery_compiler.graph import nodes
from tunery_compiler.graph.roundings import is_round_trip
from tunery_compiler.operators import CONVERTERS
from tunery_compiler.operators.guards import GUARD
from tunery_formats.onnx_files import DTYPES


def check_operators(graph: ir.Graph) -> None:
    if lacking := lacking_operators(graph):
        raise unsupported_operators(lacking)


def is_known(node: ir.Node) -> bool:
    """By its name alone."""
    name = nodes.operator_of(node)
    is_replaced = name in ("Constant", "ai.onnx.ml.ZipMap", *RANDOM_OPERATORS)
    return name in CONVERTERS or name in EXPANSIONS or is_replaced or is_function(node)


def lacking_operators(graph: ir.Graph) -> dict[str, list[str]]:
    """The nodes of each. Its name is the first word of its key."""
    lacking: dict[str, list[str]] = defaultdict(list)
    for node in graph.all_nodes():
        if what := _lacking(node):
            lacking[what] += [name for name in nodes.sources_of(node) if name not in lacking[what]]
    return lacking


def _lacking(node: ir.Node) -> str | None:
    if (
        nodes.routine_of(node)
        or nodes.misfit_of(node)
        or nodes.is_own(node, nodes.SIZES, nodes.MEASURE, GUARD)
    ):
        return None
    if any(map(is_round_trip, (node, *node.predecessors()))):
        return None
    name = nodes.operator_of(node)
    taker = CONVERTERS.get(name) or EXPANSIONS.get(name)
    if taker and (unknown := sorted(node.attributes.keys() - taker.attributes)):
        return f"{name} with the attribute {quoted(unknown)}"
    if name not in CONVERTERS:
        # It is left as it is behind an unknown operator, which hides its inputs' types.
        is_hidden = is_known(node) and any(v.type is None for v in nodes.operands(node))
        return None if is_hidden else name
    for value in (*nodes.operands(node), *filter(nodes.is_used, node.outputs)):
        if value.dtype is not None and value.dtype not in DTYPES:
            return f"{name} on {value.dtype.name.lower()}"
    if any(v.graph is None and v.const_value is None for v in nodes.operands(node)):
        return f"{name} on a sparse tensor"
    return None
