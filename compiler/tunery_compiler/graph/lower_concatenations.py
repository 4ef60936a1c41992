"""A concatenation along the last axis becomes a kernel, and so can take an epilogue."""

import math

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.kernels.workloads import Concatenate

_NARROWEST = 8  # On average. Narrower parts fill no vector.


def lower_concatenations(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Concat"):
        parts = nodes.operands(node)
        if not nodes.suits_templates(node) or not all(map(nodes.has_elements, parts)):
            continue
        *outer, channels = nodes.shape(node.outputs[0])
        is_last = nodes.attribute(node, "axis") in (-1, len(outer))
        if is_last and channels >= _NARROWEST * len(parts):
            widths = tuple(nodes.shape(part)[-1] for part in parts)
            kernel = nodes.Kernel(Concatenate(rows=math.prod(outer), widths=widths))
            rewrite = Rewrite(node)
            rewrite.finish(rewrite.kernel(kernel, parts, (*outer, channels)))
