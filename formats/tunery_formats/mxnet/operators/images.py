"""Resizing, cropping and padding."""

import functools

import numpy as np

from tunery_formats.mxnet.builder import Tensor, integers
from tunery_formats.mxnet.operators.call import Call, expect_rank
from tunery_formats.mxnet.operators.layers import deconvolution
from tunery_formats.mxnet.operators.registry import operator
from tunery_formats.mxnet.sizes import (
    NeedsFixedSize,
    Open,
    Size,
    check_table_size,
    fixed,
    is_fixed,
    typical,
)

_FINEST_SCALE = 256


def _resized(image: Tensor, sizes: list[Size], **attributes: str) -> Tensor:
    if tuple(sizes) == image.shape[2:]:
        return image
    shape = (*image.shape[:2], *sizes)
    return image.apply("Resize", None, None, image.graph.sizes(shape), **attributes).known_as(
        *shape
    )


@operator("UpSampling")
def up_sampling(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    expect_rank(first, 4)
    scale = call.integer("scale")
    if call.choice("sample_type", "nearest", "bilinear") == "bilinear":
        window = {"kernel": 2 * scale - scale % 2, "stride": scale, "pad": scale // 2}
        attributes = {name: str((size, size)) for name, size in window.items()}
        channels = fixed(first.shape[1], "number of channels")
        attributes |= dict.fromkeys(["num_filter", "num_group"], str(channels))
        return deconvolution(Call(attributes), first, *others)
    sizes = [size * scale for size in first.shape[2:]]
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    images = [_resized(image, sizes, **nearest) for image in (first, *others)]
    if call.choice("multi_input_mode", "concat", "sum", default="concat") == "sum":
        return functools.reduce(Tensor.__add__, images)
    return images[0].concat(1, *images[1:])


@operator("_contrib_BilinearResize2D")
def bilinear_resize(call: Call, image: Tensor, *model: Tensor) -> Tensor:
    expect_rank(image, 4)
    parities = ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up")
    mode = call.choice("mode", "size", "like", "odd_scale", *parities, default="size")
    if mode == "like":
        sizes = list(model[0].shape[2:])
    else:
        sides = zip(("height", "width"), image.shape[2:], strict=True)
        sizes = [_new_size(call, mode, side, size) for side, size in sides]
    corners = "align_corners" if call.flag("align_corners", True) else "pytorch_half_pixel"
    return _resized(image, sizes, mode="linear", coordinate_transformation_mode=corners)


def _new_size(call: Call, mode: str, side: str, size: Size) -> Size:
    if mode.startswith("to_"):
        return size + (size + int("odd" in mode)) % 2 * (1 if mode.endswith("up") else -1)
    if mode == "size" and not call.has(f"scale_{side}"):
        return call.integer(side, 1)
    odd = size % 2 if mode == "odd_scale" else 0
    return _scaled(size - odd, np.float32(call.number(f"scale_{side}"))) + odd


def _scaled(size: Size, scale: np.float32) -> Size:
    """MXNet multiplies in float32. Whole numbers do the same only where that rounds nothing."""
    if not isinstance(size, Open):
        return int(scale * np.float32(size))
    numerator, denominator = scale.as_integer_ratio()
    if denominator > _FINEST_SCALE:
        raise NeedsFixedSize(f"a scale of {scale:g} for an open size")
    return size * numerator // denominator


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_average_pooling(call: Call, image: Tensor) -> Tensor:
    expect_rank(image, 4)
    outputs = (call.integers("output_size", [1]) * 2)[:2]
    sides = list(zip(image.shape[2:], outputs, strict=True))
    if outputs == [1, 1]:
        return image.apply("GlobalAveragePool")
    if is_fixed(*image.shape[2:]) and all(size % count == 0 for size, count in sides):
        window = [size // count for size, count in sides]
        return image.apply("AveragePool", kernel_shape=window, strides=window)
    for size, count in sides[::-1]:  # The windows differ in size, so each row is a product.
        check_table_size([size, count])
        positions, edges = (
            call.graph.positions(size).along(0, 2),
            call.graph.positions(count) * size,
        )
        starts, ends = edges / count, (edges + (size + count - 1)) / count
        covers = (~(positions < starts) & (positions < ends)).cast(image.dtype)
        means = image.apply("MatMul", covers / (ends - starts).cast(image.dtype))
        image = means.transpose(0, 1, 3, 2)
    return image


@operator("Crop")
def crop(call: Call, image: Tensor, model: Tensor | None = None) -> Tensor:
    expect_rank(image, 4)
    sizes = model.shape[2:] if model else call.integers("h_w")
    for axis, size, offset in zip((2, 3), sizes, call.integers("offset", [0, 0]), strict=True):
        start = (image.shape[axis] - size) // 2 if call.flag("center_crop") else offset
        if not 0 <= typical(start) <= typical(image.shape[axis] - size):
            raise ValueError(f"a crop of {size} does not fit into {image.shape[axis]}")
        image = image.slice(axis, start, start + size)
    return image


@operator("Pad", "pad")
def pad(call: Call, data: Tensor) -> Tensor:
    widths, mode = call.integers("pad_width"), call.choice("mode", "constant", "edge", "reflect")
    filler = call.number("constant_value", 0.0) if mode == "constant" else None
    return data.apply("Pad", integers(widths[::2] + widths[1::2]), filler, mode=mode)
