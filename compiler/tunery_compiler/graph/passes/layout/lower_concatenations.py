"""A concatenation along the last axis becomes a kernel, and so can take an epilogue."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Concatenate, dims
from tunery_compiler.workloads.dtypes import DTypes

_NARROWEST = 8  # On average. Narrower parts fill no vector.
_MOST_PARTS = 64  # In one kernel, whose time to build grows much faster than their number.


def lower_concatenations(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Concat"):
        parts = nodes.operands(node)
        is_typed = nodes.suits_templates(node) or quantisers.suits_byte_templates(node)
        if not is_typed or not all(map(nodes.has_elements, parts)):
            continue
        *outer, channels = nodes.shape(node.outputs[0])
        is_last = nodes.attribute(node, "axis") in (-1, len(outer))
        has_widths = all(dims.is_fixed(nodes.shape(part)[-1]) for part in parts)
        if is_last and has_widths and dims.least(channels) >= _NARROWEST * len(parts):
            rewrite = Rewrite(node)
            parts = [rewrite.reshape(part, (*outer, nodes.shape(part)[-1])) for part in parts]
            rewrite.finish(_joined(rewrite, parts))


def _joined(rewrite: Rewrite, parts: list[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        return _joined(rewrite, [_joined(rewrite, parts[n : n + _MOST_PARTS]) for n in starts])
    own, outer = KernelSizes(), nodes.shape(parts[0])[:-1]
    widths = tuple(dims.typical(nodes.shape(part)[-1]) for part in parts)
    dtypes = DTypes.of_copy(nodes.dtype(parts[0]))
    work = Concatenate(rows=own.name("rows", dims.product(outer)), widths=widths, dtypes=dtypes)
    return rewrite.kernel(nodes.KernelOp(work, sizes=own.values), parts, (*outer, sum(widths)))
