"""What open sizes must meet for a graph's nodes to take their inputs.

They belong to the graph, and a run checks them before any kernel that has those sizes. So passes
may drop or fuse the nodes that they came from.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.tensors.node_info import NodeInfo
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim


@dataclass(frozen=True)
class Condition:
    """`excess` must not be negative. If it `is_exact`, it must be 0."""

    excess: Dim
    is_exact: bool
    problem: str = field(compare=False)
    node: NodeInfo = field(compare=False)


def conditions_of(graph: ir.Graph) -> list[Condition]:
    """In the order of their nodes."""
    return list(graph.meta.get("conditions", {}))


def require_at_most(node: ir.Node, one: Dim, other: Dim, problem: str) -> None:
    if not dims.is_at_most(one, other):
        _add(node, Condition(other - one, False, problem, nodes.described(node)))


def require_equal(node: ir.Node, one: Dim, other: Dim, problem: str) -> None:
    if one != other:
        _add(node, Condition(other - one, True, problem, nodes.described(node)))


def _add(node: ir.Node, condition: Condition) -> None:
    excess = condition.excess
    if dims.greatest(excess) < 0 or (condition.is_exact and dims.least(excess) > 0):
        raise nodes.invalid(node, nodes.describe_inputs(node), condition.problem)
    assert node.graph is not None
    node.graph.meta.setdefault("conditions", {}).setdefault(condition)
