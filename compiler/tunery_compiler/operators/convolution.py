"""Convolutions of any rank and type, for those that no template takes."""

import math
from typing import Any

from tunery_compiler.operators.cutting import pad
from tunery_compiler.operators.normalisation import per_channel
from tunery_compiler.operators.registry import converts
from tunery_compiler.operators.sampling import nearby
from tunery_compiler.operators.windows import Ints, Sliding, Windows
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import MOST_ELEMENTS, Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

SLIDING = ("strides", "dilations", "pads", "auto_pad")


def _biased(b: Builder, result: Tensor, bias: Tensor | None) -> Tensor:
    return b.map(lambda x, y: x + y, result, per_channel(b, bias, result)) if bias else result


def _filters_in_group(b: Builder, data: Tensor, weights: Tensor, group: int) -> Size:
    b.require(data.rank == weights.rank > 2 and group > 0, "the weights or the groups do not fit")
    filters, depth = weights.shape[:2]
    b.require(
        (depth * group == data.shape[1]) & (filters % group == 0), "the channels do not match"
    )
    return s.maximum(filters // group, 1)


def _padded(b: Builder, data: Tensor, windows: Windows) -> Tensor:
    """So that no tap needs a test."""
    sides = [0, 0, *(a.before for a in windows.slides), 0, 0, *(a.after for a in windows.slides)]
    return data if all(s.is_same(n, 0) for n in sides) else pad(b, data, sides)


@converts("Conv", also=SLIDING)
def convolve(
    b: Builder,
    data: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    in_group = _filters_in_group(b, data, weights, group)
    windows = Sliding(**sliding).over(b, data.shape[2:], weights.shape[2:])
    image, (filters, depth) = _padded(b, data, windows), weights.shape[:2]

    def term(index: Index, inner: Index) -> Value:
        channel = index[1] // in_group * depth + inner[0] if group > 1 else inner[0]
        pairs = zip(windows.place(index[2:], inner[1:]), windows.slides, strict=True)
        place = (n + slide.before for n, slide in pairs)
        return image[(index[0], channel, *place)] * weights[(index[1], *inner)]

    shape = (data.shape[0], filters, *windows.counts)
    return _biased(b, b.reduce(SUM, shape, weights.shape[1:], data.dtype, term), bias)


@converts("ConvTranspose", also=SLIDING)
def convolve_transposed(
    b: Builder,
    data: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    b.require(data.rank == weights.rank > 2 and group > 0, "the weights or the groups do not fit")
    channels, filters, *taps = weights.shape
    b.require((channels == data.shape[1]) & (channels % group == 0), "the channels do not match")
    windows = Sliding(**sliding).reversed(b, data.shape[2:], taps, output_padding, output_shape)

    def term(index: Index, inner: Index) -> Value:
        channel = index[1] // filters * (channels // group) + inner[0]
        exists, window = windows.covering(index[2:], inner[1:])
        weight = weights[(channel, index[1] % filters, *inner[1:])]
        return s.guarded(exists, data[(index[0], channel, *window)] * weight, 0)

    shape = (data.shape[0], filters * group, *windows.sizes)
    return _biased(b, b.reduce(SUM, shape, (channels // group, *taps), data.dtype, term), bias)


@converts("DeformConv", also=SLIDING)
def convolve_deformably(
    b: Builder,
    data: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    in_group = _filters_in_group(b, data, weights, group)
    (batch, channels, *sizes), (filters, depth, *taps) = data.shape, weights.shape
    windows, rank, area = Sliding(**sliding).over(b, sizes, taps), len(sizes), math.prod(taps)
    b.require(offset_group > 0 and channels % offset_group == 0, "the offsets' groups do not fit")
    b.require_shape(
        offsets.shape, (batch, offset_group * area * rank, *windows.counts), "an offset"
    )
    if mask:
        b.require_shape(mask.shape, (batch, offset_group * area, *windows.counts), "the mask")

    def corner(index: Index, sides: Index) -> Value:
        image, channel, tap, *window = index
        which = channel // (channels // offset_group) * area + tap
        place: list[Size] = []
        share = mask[(image, which, *window)] if mask else 1
        for n, start in enumerate(windows.place(tuple(window), s.unflat(tap, taps))):
            moved = s.cast(start, data.dtype) + offsets[(image, which * rank + n, *window)]
            position, weight = nearby(moved, sides[n])
            place, share = [*place, position], share * weight
        return s.guarded(windows.is_inside(tuple(place)), data[(image, channel, *place)] * share, 0)

    columns = b.reduce(
        SUM, (batch, channels, area, *windows.counts), [2] * rank, data.dtype, corner
    )
    matrix = weights.reshape((filters, depth, area))

    def term(index: Index, inner: Index) -> Value:
        channel = index[1] // in_group * depth + inner[0]
        return columns[(index[0], channel, inner[1], *index[2:])] * matrix[(index[1], *inner)]

    shape = (batch, filters, *windows.counts)
    return _biased(b, b.reduce(SUM, shape, (depth, area), data.dtype, term), bias)


@converts("Col2Im", also=SLIDING)
def columns_to_image(
    b: Builder, data: Tensor, image_shape: Tensor, block_shape: Tensor, **sliding: Any
) -> Tensor:
    sizes, taps = b.measured(image_shape.numbers()), b.measured(block_shape.numbers())
    windows, (batch, rows, columns) = Sliding(**sliding).over(b, sizes, taps), data.shape
    area, fits = math.prod(taps), (s.is_within(n, 1, MOST_ELEMENTS) for n in windows.counts)
    b.require(s.all_of(fits) & (rows % area == 0), "the blocks do not fit")
    b.require(columns == math.prod(b.measured(windows.counts)), "there are other numbers of blocks")

    def term(index: Index, tap: Index) -> Value:
        exists, window = windows.covering(index[2:], tap)
        row = index[1] * area + s.flat(tap, taps)
        return s.guarded(exists, data[index[0], row, s.flat(window, windows.counts)], 0)

    return b.reduce(SUM, (batch, rows // area, *sizes), taps, data.dtype, term)
