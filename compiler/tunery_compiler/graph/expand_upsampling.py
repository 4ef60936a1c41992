"""A Resize that only repeats pixels becomes an Expand of channels-last data, which copies runs."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant

# Coordinate modes, each with the roundings under which a whole factor just repeats.
_REPEATING = {
    "asymmetric": ("floor",),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


def expand_upsampling(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Resize"):
        if graph.opset_imports[""] < 11 or not nodes.suits_templates(node) or not _repeats(node):
            continue
        data, rewrite = nodes.operands(node)[0], Rewrite(node)
        batch, channels, height, width = nodes.shape(data)
        *_, new_height, new_width = nodes.shape(node.outputs[0])
        image = rewrite.transpose(data, windows.to_channels_last(4))
        image = rewrite.reshape(image, (batch * height, 1, width, 1, channels))
        repeats = new_constant(np.array([1, new_height // height, 1, new_width // width, 1]))
        image = rewrite.operator("Expand", image, repeats)
        image = rewrite.reshape(image, (batch, new_height, new_width, channels))
        rewrite.finish(rewrite.transpose(image, windows.to_channels_first(4)))


def _repeats(node: ir.Node) -> bool:
    before, after = nodes.shape(nodes.operands(node)[0]), nodes.shape(node.outputs[0])
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = nodes.attribute(node, "nearest_mode", "round_prefer_floor")
    # A scale of 2.1 can give the shape that 2 gives, but from other pixels.
    scales = nodes.constant(node.inputs[2]) if len(node.inputs) > 2 else None
    return (
        nodes.attribute(node, "mode", "nearest") == "nearest"
        and rounding in _REPEATING.get(coordinates, ())
        and nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and (scales is None or not (scales % 1).any())
        and len(before) == 4
        and before[:2] == after[:2]
        and not np.mod(after, before).any()
    )
