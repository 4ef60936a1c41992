"""A quantised embedding is stored in bytes, and only the rows that a run picks are widened."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.quantisers import DEQUANTISE
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def narrow_tables(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Gather"):
        table = nodes.operands(node)[0]
        is_table = quantisers.scales_of(table) is not None and len(nodes.shape(table)) == 2
        if is_table and nodes.attribute(node, "axis", 0) == 0 and nodes.has_elements(*node.outputs):
            _narrow(node)


def _narrow(node: ir.Node) -> None:
    table, indices = nodes.operands(node)
    by_row = quantisers.integers_of(table, axis=0)
    if (found := by_row or quantisers.integers_of(table, axis=1)) is None:
        return
    (steps, scales), low = found, min(found[0].min(), 0)
    if max(steps.max(), 0) - low > 255:
        return
    rewrite, is_uniform = Rewrite(node), (scales == scales[0]).all()
    (rows,) = rewrite.like_old([new_constant((steps - low).astype(np.uint8)), indices])
    scale = new_constant(scales[0] if is_uniform else np.float32(1))
    result = rewrite.operator(DEQUANTISE, rows, scale, new_constant(np.uint8(-low)))
    if not is_uniform:
        (factors,) = (
            rewrite.like_old([new_constant(scales[:, None]), indices])
            if by_row
            else [new_constant(scales)]
        )
        result = rewrite.operator("Mul", result, factors)
    rewrite.finish(result)
