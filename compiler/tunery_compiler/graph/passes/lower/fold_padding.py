"""A Pad of zeros before a convolution, as TensorFlow exports it, becomes the convolution's own."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite


def fold_padding(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Conv"):
        padding = nodes.producer(nodes.operands(node)[0], "Pad")
        if padding is None or nodes.attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            continue
        if (added := _spatial_zeros(padding)) is None:
            continue
        pads = np.add(nodes.attribute(node, "pads", 0), added).tolist()
        rewrite = Rewrite(node)
        rewrite.cover([padding])
        rewrite.finish(*rewrite.like_old([padding.inputs[0], *node.inputs[1:]], pads=pads))


def _spatial_zeros(padding: ir.Node) -> list[int] | None:
    """What it adds before and after each spatial axis, if that is zeros and it does no more."""
    # Sizes and filler are attributes before opset 11.
    _, sizes, filler, axes = [*padding.inputs, None, None, None][:4]
    pads = nodes.constant(sizes) if sizes else nodes.attribute(padding, "pads")
    value = nodes.number(filler) if filler else nodes.attribute(padding, "value", 0)
    if (
        pads is None
        or value != 0
        or axes
        or nodes.attribute(padding, "mode", "constant") != "constant"
    ):
        return None
    sides = np.reshape(pads, (2, -1))
    return None if sides[:, :2].any() or sides.min() < 0 else sides[:, 2:].ravel().tolist()
