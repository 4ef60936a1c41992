"""Experimental operators that ONNX has dropped or changed, and that ONNX Runtime still runs."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_at_most


def before_opset(first: int) -> Callable[[ir.Node], bool]:
    return lambda node: nodes.opset_of(node) < first


@expands("", "Scale")
def scaled(spelling: Spelling, data: ir.Value, scale: float = 1.0) -> ir.Value:
    return data if scale == 1 else spelling.operator("Mul", data, spelling.number(scale, data))


@expands("", "Affine")
def affine(spelling: Spelling, data: ir.Value, alpha: float = 1.0, beta: float = 0.0) -> ir.Value:
    return spelling.operator("Add", scaled(spelling, data, alpha), spelling.number(beta, data))


@expands("", "ImageScaler")
def scale_image(
    spelling: Spelling, images: ir.Value, scale: float = 1.0, bias: Sequence[float] = ()
) -> ir.Value:
    channels, result = spelling.shape(images, 4)[1], scaled(spelling, images, scale)
    if not bias:
        return result
    spelling.require_equal(channels, len(bias), "it needs a bias for each channel")
    return spelling.operator("Add", result, spelling.number(np.reshape(bias, (-1, 1, 1)), images))


@expands("", "ParametricSoftplus")
def parametric_softplus(spelling: Spelling, data: ir.Value, alpha: float, beta: float) -> ir.Value:
    return scaled(spelling, spelling.operator("Softplus", scaled(spelling, data, beta)), alpha)


@expands("", "ScaledTanh")
def scaled_tanh(spelling: Spelling, data: ir.Value, alpha: float, beta: float) -> ir.Value:
    return scaled(spelling, spelling.operator("Tanh", scaled(spelling, data, beta)), alpha)


@expands("", "ThresholdedRelu", when=before_opset(10))
def thresholded_relu(spelling: Spelling, data: ir.Value, alpha: float = 1.0) -> ir.Value:
    return spelling.operator("ThresholdedRelu", data, alpha=alpha)


@expands("", "MeanVarianceNormalization", when=before_opset(9))
def standardise(
    spelling: Spelling, images: ir.Value, across_channels: int = 0, normalize_variance: int = 1
) -> ir.Value:
    """Like its successor, it takes the whole batch together. But it adds no epsilon."""
    spelling.shape(images, 4)
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    centred = spelling.operator("Sub", images, spelling.operator("ReduceMean", images, axes=axes))
    if not normalize_variance:
        return centred
    variance = spelling.operator(
        "ReduceMean", spelling.operator("Mul", centred, centred), axes=axes
    )
    return spelling.operator("Div", centred, spelling.operator("Sqrt", variance))


@expands("", "Crop")
def crop(
    spelling: Spelling, images: ir.Value, border: Sequence[int], scale: Sequence[int] = ()
) -> ir.Value:
    """`border` is left, top, right and bottom. A `scale` is the result's height and width."""
    is_valid = len(border) == 4 and len(scale) in (0, 2) and min(*border, *scale) >= 0
    spelling.require(is_valid, "border needs four sizes, and scale two")
    left, top, right, bottom = border
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        size = spelling.shape(images, 4)[axis]
        stop = start + scale[axis - 2] if scale else size - margin
        for needed in (start + margin, stop):
            require_at_most(spelling.node, needed, size, "the image is too small")
        images = spelling.slice(images, axis, start, stop)
    return images


@expands("", "DynamicSlice")
def dynamic_slice(
    spelling: Spelling,
    data: ir.Value,
    starts: ir.Value,
    stops: ir.Value,
    axes: ir.Value | None = None,
) -> ir.Value:
    return spelling.operator("Slice", data, starts, stops, *filter(None, [axes]))
