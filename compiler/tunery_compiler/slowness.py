"""Warns of a model that spends much of its time in generic kernels, and names their nodes."""

import contextlib
from collections.abc import Mapping, Sequence

from tunery.documents.manifest import KernelCall
from tunery_compiler.frontend.reading import read_model
from tunery_compiler.frontend.source import Source, each_shape_set

_TEMPLATE_OR_ROUTINE = "tunery_"  # How their kernels' names begin.
_LEAST_SHARE, _LEAST_MS = 0.3, 0.2  # Of a run.
_LEAST_NAMED = 0.1  # Of the slowest generic kernel's time.
_MOST_NAMED = 10


def generic_kernels(
    seconds: Mapping[str, float], latency_ms: float, calls: Sequence[KernelCall], source: Source
) -> list[str]:
    """`seconds` are each kernel's within the model, for the set of shapes that makes `calls`."""
    generic = {name: s for name, s in seconds.items() if not name.startswith(_TEMPLATE_OR_ROUTINE)}
    share = sum(generic.values()) / sum(seconds.values()) if generic else 0
    if share < _LEAST_SHARE or share * latency_ms < _LEAST_MS:
        return []
    least_s = _LEAST_NAMED * max(generic.values())
    slow = [call for call in calls if generic.get(call.kernel, 0) >= least_s]
    slow.sort(key=lambda call: -generic[call.kernel])
    nodes, operators = (
        list(dict.fromkeys(n for call in slow for n in call.nodes)),
        _operators(source),
    )
    named = [f"{operators.get(name, '')} {name!r}".strip() for name in nodes[:_MOST_NAMED]]
    more = f" and {len(nodes) - _MOST_NAMED} more" if nodes[_MOST_NAMED:] else ""
    return [
        f"The artifact spends {share:.0%} of its time in generic kernels, which are not tuned. "
        f"The slowest compute the nodes {', '.join(named)}{more}."
    ]


def _operators(source: Source) -> dict[str | None, str]:
    """By node. One with no name is called after its operator anyway."""
    with contextlib.closing(each_shape_set(source)) as sets:
        graph = read_model(next(sets).model).graph
    return {node.name: node.op_type for node in graph.all_nodes()}
