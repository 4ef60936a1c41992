"""Reading an image between its pixels, at places that another tensor gives."""

import math
from collections.abc import Callable
from typing import Any

from tunery_compiler.operators.axes import mirrored
from tunery_compiler.operators.registry import converts, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

ALIGN_REGIONS = "AlignRegions"  # A node that is RoiAlign with the channels last.

_REGION_SETTINGS = (
    *("coordinate_transformation_mode", "mode", "sampling_ratio", "spatial_scale"),
    *("output_height", "output_width"),
)
_MOST_SAMPLES = 2**12  # Along one side of a region's cell.


def triangle(distance: Value) -> Value:
    """The weight of a pixel in linear interpolation."""
    return s.maximum(0.0, 1 - s.absolute(distance))


def cubic(distance: Value, a: float = -0.75) -> Value:
    """The weight of a pixel in cubic interpolation."""
    x = s.absolute(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return s.where(x <= 1, near, s.where(x < 2, far, 0))


def nearby(
    place: Value, tap: Size, weight: Callable[[Value], Value] = triangle
) -> tuple[Size, Value]:
    """The pixel that is `tap` after the one at or before `place`, and its weight."""
    below = s.floor(place)
    return s.whole(below) + tap, weight(place - below - s.cast(tap, place.dtype))


_Tap = Callable[[Value, Size], tuple[Size, Value]]
_LINEAR: tuple[int, _Tap] = (2, nearby)
_CUBIC: tuple[int, _Tap] = (4, lambda place, tap: nearby(place, tap - 1, cubic))
_GRID_MODES: dict[str, tuple[int, _Tap]] = {
    "nearest": (1, lambda place, _: (s.whole(s.rounded(place)), 1)),
    **dict.fromkeys(("linear", "bilinear"), _LINEAR),
    **dict.fromkeys(("cubic", "bicubic"), _CUBIC),
}


@converts("GridSample")
def grid_sample(
    b: Builder,
    data: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    (batch, channels, *sizes), rank = data.shape, data.rank - 2
    b.require_shape(grid.shape, (batch, *grid.shape[1 : rank + 1], rank), "the grid")
    b.require(s.all_of(size > 0 for size in sizes), "the image is empty")
    paddings: dict[str, Callable[[Size, Size], Size]] = {
        "zeros": lambda position, _: position,
        "border": lambda position, size: s.clamp(position, 0, size - 1),
        "reflection": lambda position, size: mirrored(position, size, not align_corners),
    }
    (taps, tap_at), fold = option(b, mode, _GRID_MODES), option(b, padding_mode, paddings)

    def in_pixels(index: Index) -> Value:
        size, share = s.cast(s.pick(sizes[::-1], index[-1]), grid.dtype), grid[index] + 1
        return share / 2 * (size - 1) if align_corners else (share * size - 1) / 2

    places = b.compute(grid.shape, grid.dtype, in_pixels).stored()

    if taps > 1 and not s.is_float(data.dtype):
        raise b.unsupported("interpolation of integers")

    def entry(index: Index) -> tuple[Size, Value]:
        """A tap's pixel, which is -1 outside the image, and its weight. All channels share them."""
        image, tap, output = index[0], index[1 : rank + 1], index[rank + 1 :]
        found = [tap_at(places[(image, *output, rank - 1 - n)], tap[n]) for n in range(rank)]
        pixel = [fold(position, size) for (position, _), size in zip(found, sizes, strict=True)]
        is_inside = s.all_of(s.is_within(n, 0, size) for n, size in zip(pixel, sizes, strict=True))
        return s.where(is_inside, s.flat(pixel, sizes), -1), math.prod(share for _, share in found)

    outputs = grid.shape[1:-1]
    table = (batch, *[taps] * rank, *outputs)
    pixels = b.compute(table, "int64", lambda index: entry(index)[0]).stored()
    shares = b.compute(table, data.dtype, lambda index: entry(index)[1]).stored()
    planes = data.reshape((batch, channels, math.prod(sizes)))

    def term(index: Index, tap: Index) -> Value:
        at = (index[0], *tap, *index[2:])
        value = planes[(*index[:2], s.maximum(pixels[at], 0))] * shares[at]
        return s.where(pixels[at] < 0, 0, value)

    return b.reduce(SUM, (batch, channels, *outputs), [taps] * rank, data.dtype, term)


@converts("RoiAlign", also=_REGION_SETTINGS)
def roi_align(b: Builder, data: Tensor, regions: Tensor, images: Tensor, **settings: Any) -> Tensor:
    if b.node.opset < 16:
        settings["coordinate_transformation_mode"] = "output_half_pixel"
    pixels = data.transpose((0, 2, 3, 1))
    return align_regions(b, pixels, regions, images, **settings).transpose((0, 3, 1, 2))


def align_regions(
    b: Builder,
    data: Tensor,
    regions: Tensor,
    images: Tensor,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """RoiAlign with the channels last, so that they share each sample's pixels and weights."""
    (batch, *sizes, channels), cells = data.shape, (output_height, output_width)
    shift = option(b, coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    is_mean = option(b, mode, {"avg": True, "max": False})
    b.require_shape(regions.shape, (*images.shape, 4), "the list of regions")
    b.require(s.all_of(size > 0 for size in sizes), "the image is empty")
    b.require_within(images, 0, batch, "a batch index")
    result = b.empty((*images.shape, *cells, channels), data.dtype)

    def real(number: Size) -> Value:
        return s.cast(number, data.dtype)

    with b.serial() as code, code.loop(result.shape[0], parallel=True) as region:
        image, starts, spans, counts = code.let(images[region]), [], [], []
        for n, count in enumerate(cells):
            low, high = (regions[region, side - n] * spatial_scale - shift for side in (1, 3))
            starts.append(code.let(low))
            spans.append(code.let((high - low if shift else s.maximum(1.0, high - low)) / count))
            counts.append(code.let(sampling_ratio or s.whole(s.ceil(spans[-1]), _MOST_SAMPLES)))
        with code.each(cells) as cell:
            with code.loop(channels) as channel:
                code.store(result, (region, *cell, channel), 0)
            with code.each(counts) as sample:
                is_near, sides = True, []
                for n, size in enumerate(sizes):
                    within = (real(sample[n]) + 0.5) * spans[n] / real(counts[n])
                    place = code.let(starts[n] + real(cell[n]) * spans[n] + within)
                    is_near &= (place >= -1) & (place <= real(size))
                    place = code.let(s.clamp(place, 0.0, real(size - 1)))
                    pairs = (nearby(place, tap) for tap in (0, 1))
                    sides.append([(code.let(s.clamp(at, 0, size - 1)), w) for at, w in pairs])
                share = 1 / real(math.prod(counts)) if is_mean else 1
                # In variables: TVM would write a `let` out wherever it is used.
                counted = code.variable(s.count_of([is_near]))
                taps = [
                    (y, x, code.variable(high * wide * share))
                    for y, high in sides[0]
                    for x, wide in sides[1]
                ]
                with code.loop(channels) as channel:
                    total = code.variable(result[(region, *cell, channel)])
                    corners = [
                        s.where(counted.get() > 0, data[image, y, x, channel] * weight.get(), 0)
                        for y, x, weight in taps
                    ]
                    if is_mean:
                        total.add(sum(corners))
                    else:
                        total.set(s.where(sum(sample) == 0, corners[0], total.get()))
                        for corner in corners:
                            total.set(s.maximum(total.get(), corner))
                    code.store(result, (region, *cell, channel), total.get())
    return result
