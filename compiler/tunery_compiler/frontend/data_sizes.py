"""Names the sizes that depend on data, so that the nodes behind them can become kernels."""

import itertools
import math

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Symbol

_TYPICAL = 64  # Nothing is known of the data yet.
_TYPICAL_ELEMENTS = 2**16  # Several such sizes share this many.


class Measurer:
    """It puts a Measure node behind a value. That gives the same tensor, with all sizes named."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def measure(self, value: ir.Value, graph: ir.Graph) -> None:
        pattern, users = nodes.pattern(value), value.uses()
        if pattern is None or nodes.has_shape(value) or not users:
            return
        if (value.dtype, len(pattern)) == (ir.DataType.INT64, 1):  # It may be a shape of open rank.
            return
        sizes = nodes.known_sizes(value)
        known = math.prod(max(dims.typical(size), 1) for size in sizes if size is not None)
        room = (_TYPICAL_ELEMENTS / known) ** (1 / sizes.count(None))
        typical = _TYPICAL if sizes.count(None) == 1 else min(max(int(room), 2), _TYPICAL)
        result = ir.Value(name=nodes.new_name(), type=value.type)
        nodes.set_shape(
            result,
            [
                dims.named(Symbol(f"?{next(self._numbers)}", typical)) if n is None else n
                for n in sizes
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
