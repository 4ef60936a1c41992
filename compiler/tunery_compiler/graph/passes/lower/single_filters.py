"""A Conv with one filter, such as a vocoder's last, becomes a depthwise one and a sum of channels.

As a product it would have one column, and use one lane of each vector.
"""

import math

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant

_FEWEST_CHANNELS, _FEWEST_TAPS = 8, 5


def split_single_filters(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Conv"):
        data, filters, *bias = nodes.operands(node)
        if (weights := nodes.constant(filters)) is None or not nodes.suits_templates(node):
            continue
        count, channels, *window = weights.shape
        is_large = channels >= _FEWEST_CHANNELS and math.prod(window) >= _FEWEST_TAPS
        if count == 1 and is_large and nodes.shape(data)[1] == channels:
            rewrite, ones = Rewrite(node), np.ones((1, channels, *[1] * len(window)), np.float32)
            (terms,) = rewrite.like_old(
                [data, new_constant(weights.swapaxes(0, 1))], group=channels
            )
            rewrite.finish(rewrite.operator("Conv", terms, new_constant(ones), *bias))
