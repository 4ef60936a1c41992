"""BatchNormalization with constant statistics becomes a Mul and an Add, which later passes fold."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def expand_batch_norm(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "BatchNormalization"):
        data, *parameters = nodes.operands(node)
        arrays = [array for array in map(nodes.constant, parameters) if array is not None]
        is_training = nodes.attribute(node, "training_mode") or len(node.outputs) > 1
        if is_training or len(arrays) != 4 or not nodes.suits_templates(node):
            continue
        # Old opsets allow statistics per element too, so only the missing axes are added.
        missing = (1,) * (len(nodes.shape(data)) - 1 - arrays[0].ndim)
        gain, shift, mean, variance = (a.reshape(a.shape + missing).astype(float) for a in arrays)
        scale = gain / np.sqrt(variance + nodes.attribute(node, "epsilon", 1e-5))
        offset = shift - mean * scale
        rewrite = Rewrite(node)
        scaled = rewrite.operator("Mul", data, new_constant(scale.astype(np.float32)))
        rewrite.finish(rewrite.operator("Add", scaled, new_constant(offset.astype(np.float32))))
