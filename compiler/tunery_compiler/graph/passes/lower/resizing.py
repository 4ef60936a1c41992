"""A Resize of images is done on channels-last data, where each step moves whole vectors.

One that only repeats pixels becomes an Expand.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims

# Coordinate modes, each with the roundings under which a whole factor just repeats.
_REPEATING = {
    "asymmetric": ("floor",),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}
_COORDINATES = "coordinate_transformation_mode"
_OPSET = 19
_FEWEST_CHANNELS = 4  # Fewer fill no vector.


def lower_resizing(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Resize", "Upsample"):
        if nodes.suits_templates(node):
            old, new = nodes.shape(nodes.operands(node)[0]), nodes.shape(node.outputs[0])
            if old[:2] == new[:2] and old != new:
                _lower(node)


def _lower(node: ir.Node) -> None:
    data, new = nodes.operands(node)[0], nodes.shape(node.outputs[0])[2:]
    rank, scales = len(new) + 2, _scales(node)
    is_spatial = any(node.inputs[3:]) if scales is None else (scales[:2] == 1).all()
    if not is_spatial or (settings := _settings(node, scales)) is None:
        return
    factors = list(map(dims.exact_quotient, new, nodes.shape(data)[2:]))
    whole = [factor for factor in factors if isinstance(factor, int)]
    # A scale of 2.1 can give the shape that 2 gives, but from other pixels.
    repeats = _repeats(settings) and whole == (factors if scales is None else scales[2:].tolist())
    if not repeats and dims.greatest(nodes.shape(data)[1]) < _FEWEST_CHANNELS:
        return
    rewrite = Rewrite(node)
    image = rewrite.transpose(data, windows.to_channels_last(rank))
    if repeats:
        image = _repeated(rewrite, image, whole)
    else:
        target = [None, rewrite.sizes(new)] if scales is None else [new_constant(scales[2:])]
        settings["axes"] = list(range(1, rank - 1))
        image = rewrite.operator("Resize", image, None, *target, opset=_OPSET, **settings)
    rewrite.finish(rewrite.transpose(image, windows.to_channels_first(rank)))


def _scales(node: ir.Node) -> Array | None:
    """One for each axis, if they are constant."""
    given, scales = nodes.scales_of(node), np.ones(len(nodes.shape(node.outputs[0])), np.float32)
    axes = list(nodes.attribute(node, "axes", range(len(scales))))
    if given is None or len(given) != len(axes):
        return None
    scales[axes] = given
    return scales


def _settings(node: ir.Node, scales: Array | None) -> dict[str, Any] | None:
    """As the newest opsets name them. None if more than the sizes decides which pixels are read."""
    settings = {name: each.value for name, each in node.attributes.items()}
    if nodes.opset_of(node) < 11:  # These round up when they shrink.
        mode = settings.get("mode", "nearest").replace("bilinear", "linear")
        settings = {"mode": mode, _COORDINATES: "asymmetric", "nearest_mode": "floor"}
        return settings if scales is not None and scales.min() >= 1 else None
    stretches = settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return settings if stretches and settings.get(_COORDINATES) != "tf_crop_and_resize" else None


def _repeats(settings: dict[str, Any]) -> bool:
    roundings = _REPEATING.get(settings.get(_COORDINATES, "half_pixel"), ())
    rounding = settings.get("nearest_mode", "round_prefer_floor")
    return settings.get("mode", "nearest") == "nearest" and rounding in roundings


def _repeated(rewrite: Rewrite, image: ir.Value, factors: Sequence[int]) -> ir.Value:
    batch, *sizes, channels = nodes.shape(image)
    pairs = list(zip(sizes, factors, strict=True))
    image = rewrite.reshape(image, (batch, *(n for size in sizes for n in (size, 1)), channels))
    image = rewrite.broadcast(image, (batch, *(n for pair in pairs for n in pair), channels))
    return rewrite.reshape(image, (batch, *(size * factor for size, factor in pairs), channels))
