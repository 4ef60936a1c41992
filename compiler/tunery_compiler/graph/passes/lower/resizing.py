"""A Resize of images is done on channels-last data, where each step moves whole vectors.

Repeating pixels becomes an Expand. Linear interpolation gathers and blends, one axis at a time.
"""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.operators.resizing import PLACES, ResizedAxis

# Coordinate modes, each with the roundings under which a whole factor just repeats.
_REPEATING = {
    "asymmetric": ("floor",),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}
_BLENDING = (*_REPEATING, "align_corners")


def lower_resizing(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Resize"):
        if nodes.opset_of(node) < 11 or (scales := _image_scales(node)) is None:
            continue
        mode = nodes.attribute(node, "mode", "nearest")
        coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
        rounding = nodes.attribute(node, "nearest_mode", "round_prefer_floor")
        is_whole = not (scales % 1).any()
        repeats = mode == "nearest" and is_whole and rounding in _REPEATING.get(coordinates, ())
        blends = mode == "linear" and coordinates in _BLENDING
        if not repeats and not blends:
            continue
        rewrite, sizes = Rewrite(node), nodes.shape(node.outputs[0])[2:]
        image = rewrite.transpose(nodes.operands(node)[0], windows.to_channels_last(4))
        if repeats:
            image = _repeated(rewrite, image, *scales.astype(int).tolist())
        else:
            for axis, scale, size in zip((1, 2), scales, sizes, strict=True):
                resized = ResizedAxis(nodes.shape(image)[axis], size, scale, real=float)
                places = np.broadcast_to(PLACES[coordinates](np.arange(size), resized), size)
                image = _blended(rewrite, image, axis, places)
        rewrite.finish(rewrite.transpose(image, windows.to_channels_first(4)))


def _image_scales(node: ir.Node) -> Array | None:
    """Those of height and width, if it scales no more than that, and in the plain way."""
    if not nodes.suits_templates(node) or "axes" in node.attributes:
        return None
    if nodes.operands(node)[0].shape == node.outputs[0].shape:
        return None
    if (
        nodes.attribute(node, "antialias")
        or nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return None
    # A scale of 2.1 can give the shape that 2 gives, but from other pixels.
    scales = nodes.constant(node.inputs[2]) if len(node.inputs) > 2 else None
    if scales is None or scales.size == 0:
        scales = np.divide(nodes.shape(node.outputs[0]), nodes.shape(nodes.operands(node)[0]))
    return scales[2:].astype(float) if len(scales) == 4 and (scales[:2] == 1).all() else None


def _repeated(rewrite: Rewrite, image: ir.Value, down: int, across: int) -> ir.Value:
    batch, height, width, channels = nodes.shape(image)
    image = rewrite.reshape(image, (batch * height, 1, width, 1, channels))
    image = rewrite.operator("Expand", image, new_constant([1, down, 1, across, 1]))
    return rewrite.reshape(image, (batch, height * down, width * across, channels))


def _blended(rewrite: Rewrite, image: ir.Value, axis: int, places: Array) -> ir.Value:
    last = nodes.shape(image)[axis] - 1
    places = np.clip(places, 0, last).round(7)  # So that no share rounds to 0 in float32.
    below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    # A pixel that is hit takes both halves. A share of 0 would spread its neighbour's NaN.
    shares = np.where(below == above, 0.5, places - below)
    upper_share = shares.astype(np.float32).reshape(-1, *[1] * (3 - axis))
    terms = (
        rewrite.operator(
            "Mul",
            rewrite.operator("Gather", image, new_constant(pixels), axis=axis),
            new_constant(share),
        )
        for pixels, share in ((below, 1 - upper_share), (above, upper_share))
    )
    return rewrite.operator("Add", *terms)
