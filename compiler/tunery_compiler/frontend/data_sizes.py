"""Names the sizes that depend on data, so that the nodes behind them can become kernels."""

import itertools
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim, Symbol

_TYPICAL = 64  # Where nothing is known of the data.
_TYPICAL_ELEMENTS = 2**16  # Several such sizes share this many.


class Measurer:
    """It puts a Measure node behind a value. That gives the same tensor, with all sizes named."""

    def __init__(self, seen: Mapping[str, Sequence[int]] | None = None) -> None:
        """`seen` are the shapes that some values had in a run, by their names."""
        self._numbers, self._seen = itertools.count(), seen or {}

    def measure(self, value: ir.Value, graph: ir.Graph) -> None:
        pattern, users = nodes.pattern(value), value.uses()
        if pattern is None or nodes.has_shape(value) or not users:
            return
        if (value.dtype, len(pattern)) == (ir.DataType.INT64, 1):  # It may be a shape of open rank.
            return
        sizes = nodes.known_sizes(value)
        typical = _typical(sizes, self._seen.get(str(value.name), ()))
        result = ir.Value(name=nodes.new_name(), type=value.type)
        nodes.set_shape(
            result,
            [
                dims.named(Symbol(f"?{next(self._numbers)}", usual)) if n is None else n
                for n, usual in zip(sizes, typical, strict=True)
            ],
        )
        node = nodes.own_node(nodes.MEASURE, [value], [result])
        if source := value.producer():
            graph.insert_after(source, node)
            nodes.absorb(node, [source])
        else:
            graph.insert_before(graph[0], node)
        for user, position in users:
            user.replace_input_with(position, result)


def _typical(sizes: Sequence[Dim | None], seen: Sequence[int]) -> list[int]:
    """For each axis. A lone size may count detections, and a few say little of other runs."""
    count = sizes.count(None)
    if len(seen) == len(sizes) and all(seen):
        return [max(size, _TYPICAL if count == 1 else 1) for size in seen]
    known = math.prod(max(dims.typical(size), 1) for size in sizes if size is not None)
    room = (_TYPICAL_ELEMENTS / known) ** (1 / count)
    return [_TYPICAL if count == 1 else min(max(int(room), 2), _TYPICAL)] * len(sizes)
