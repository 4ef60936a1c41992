"""Resize and Upsample, one axis at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunery_compiler.operators.axes import axes_of, by_axis, replaced
from tunery_compiler.operators.reductions import reduced
from tunery_compiler.operators.registry import Setting, converts, numbers, option
from tunery_compiler.operators.sampling import cubic, nearby, triangle
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

_Kernel = tuple[int, Callable[[Value], Value]]  # A radius, and the weight at each distance.


def _real(value: Value) -> Value:
    """Places are float32, as in ONNX Runtime, since their rounding decides which pixel is read."""
    return s.cast(value, "float32")


def _over(dividend: Value, divisor: Value) -> Value:
    """Rounded as a float32 division is, even where TVM multiplies by the divisor's reciprocal."""
    return _real(s.cast(dividend, "float64") / s.cast(divisor, "float64"))


@dataclass(frozen=True)
class _Axis:
    old: Size
    new: Size
    scale: Value
    start: Value = 0.0  # Of the region of interest.
    end: Value = 1.0


def _half_pixel(n: Value, axis: _Axis) -> Value:
    return _over(n + 0.5, axis.scale) - 0.5


def _symmetric(n: Value, axis: _Axis) -> Value:
    old = _real(axis.old)
    return old / 2 * (1 - _real(axis.new) / (axis.scale * old)) + _over(n + 0.5, axis.scale) - 0.5


def _cropped(n: Value, axis: _Axis) -> Value:
    last, steps = _real(axis.old - 1), _real(s.maximum(axis.new - 1, 1))
    place = axis.start * last + _over(n * (axis.end - axis.start) * last, steps)
    return s.where(axis.new > 1, place, 0.5 * (axis.start + axis.end) * last)


# Where each output lies in the input.
_PLACES: dict[str, Callable[[Value, _Axis], Value]] = {
    "align_corners": lambda n, a: _over(n * _real(a.old - 1), s.maximum(a.new - 1, 1)),
    "asymmetric": lambda n, axis: _over(n, axis.scale),
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda n, axis: s.where(axis.new > 1, _half_pixel(n, axis), 0),
    "tf_crop_and_resize": _cropped,
    "tf_half_pixel_for_nn": lambda n, axis: _over(n + 0.5, axis.scale),
}
_ROUNDINGS: dict[str, Callable[[Value, _Axis], Value]] = {
    "ceil": lambda place, _: s.ceil(place),
    "floor": lambda place, _: s.floor(place),
    "round_prefer_ceil": lambda place, _: s.floor(place + 0.5),
    "round_prefer_floor": lambda place, _: s.ceil(place - 0.5),
    "opset 10": lambda place, axis: s.where(axis.scale < 1, s.ceil(place), s.floor(place)),
}


@dataclass(frozen=True)
class _Method:
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    def resize(self, b: Builder, data: Tensor, axes: list[_Axis]) -> Tensor:
        crops, dtype = self.coordinate_transformation_mode == "tf_crop_and_resize", data.dtype
        if self.mode != "nearest" and not s.is_float(dtype):
            data = data.astype("float32")
        outside = []
        for n, axis in enumerate(axes):
            if s.is_same(axis.scale == 1, True) and not crops:
                continue
            b.require((axis.old > 0) | (axis.new == 0), "an empty axis would grow")
            places = self._places(b, axis)
            data = self._step(b, data, n, axis, places)
            outside.append((n, places, _real(axis.old - 1)))

        def element(index: Index) -> Value:
            tests = ((at[index[n]] < 0) | (at[index[n]] > last) for n, at, last in outside)
            return s.where(crops and s.any_of(tests), filler[()], s.cast(data[index], dtype))

        filler = b.constant(self.extrapolation_value).astype(dtype)
        return b.compute(data.shape, dtype, element) if crops else data.astype(dtype)

    def _places(self, b: Builder, axis: _Axis) -> Tensor:
        place = option(b, self.coordinate_transformation_mode, _PLACES)
        is_kept = False if place is _cropped else axis.scale == 1
        return b.compute(
            [axis.new], "float32", lambda i: s.where(is_kept, _real(i[0]), place(_real(i[0]), axis))
        ).stored()

    def _step(self, b: Builder, data: Tensor, n: int, axis: _Axis, places: Tensor) -> Tensor:
        if self.mode == "nearest":
            return self._nearest(b, data, n, axis, places)
        kinds: dict[str, _Kernel] = {
            "linear": (1, triangle),
            "cubic": (2, functools.partial(cubic, a=self.cubic_coeff_a)),
        }
        step = self._filtered if self.antialias or self.exclude_outside else _interpolated
        return step(b, data, n, axis, places, option(b, self.mode, kinds))

    def _nearest(self, b: Builder, data: Tensor, n: int, axis: _Axis, places: Tensor) -> Tensor:
        rounded = option(b, self.nearest_mode, _ROUNDINGS)

        def pixel(place: Value) -> Size:
            return s.clamp(s.whole(rounded(place, axis)), 0, axis.old - 1)

        pixels = b.map(pixel, places, dtype="int64").stored()
        shape = replaced(data.shape, n, axis.new)
        return b.compute(shape, data.dtype, lambda i: data[replaced(i, n, pixels[i[n]])])

    def _filtered(
        self, b: Builder, data: Tensor, n: int, axis: _Axis, places: Tensor, kernel: _Kernel
    ) -> Tensor:
        radius, profile = kernel
        squeeze = s.minimum(axis.scale, 1.0) if self.antialias else _real(1)
        (reach,) = b.fixed(s.whole(s.ceil(radius / squeeze)))

        def pixel(output: Size, tap: Size) -> Size:
            return s.whole(s.floor(places[output])) + 1 - reach + tap

        def weight(index: Index) -> Value:
            counts = s.is_within(pixel(*index), 0, axis.old) if self.exclude_outside else True
            return s.where(counts, profile((_real(pixel(*index)) - places[index[0]]) * squeeze), 0)

        weights = b.compute((axis.new, 2 * reach), "float32", weight).stored()
        weights = b.map(lambda x, total: x / total, weights, reduced(b, SUM, weights, [1])).stored()

        def term(index: Index, tap: Index) -> Value:
            source = replaced(index, n, s.clamp(pixel(index[n], *tap), 0, axis.old - 1))
            share = s.cast(weights[(index[n], *tap)], data.dtype)
            return s.where(share == 0, 0, data[source] * share)  # An infinity must not spread.

        return b.reduce(SUM, replaced(data.shape, n, axis.new), weights.shape[1:], data.dtype, term)


def _interpolated(
    b: Builder, data: Tensor, n: int, axis: _Axis, places: Tensor, kernel: _Kernel
) -> Tensor:
    """A pixel that is hit takes all the taps. A share of 0 would spread its neighbour's NaN."""
    (radius, profile), taps = kernel, 2 * kernel[0]

    def entry(tap: Size, output: Size) -> tuple[Size, Value]:
        is_hit = places[output] == s.floor(places[output])
        pixel, share = nearby(places[output], s.where(is_hit, 0, tap + 1 - radius), profile)
        return s.clamp(pixel, 0, axis.old - 1), s.where(is_hit, 1 / taps, share)

    pixels = b.compute((taps, axis.new), "int64", lambda i: entry(*i)[0]).stored()
    shares = b.compute((taps, axis.new), data.dtype, lambda i: entry(*i)[1]).stored()

    def element(index: Index) -> Value:
        sources = (data[replaced(index, n, pixels[tap, index[n]])] for tap in range(taps))
        return sum(source * shares[tap, index[n]] for tap, source in enumerate(sources))

    return b.compute(replaced(data.shape, n, axis.new), data.dtype, element)


def _by_scales(b: Builder, shape: Index, scales: list[Value]) -> tuple[list[Size], list[Value]]:
    scales = list(map(_real, scales))
    b.require(s.all_of(scale > 0 for scale in scales), "a scale is not positive")
    pairs = zip(shape, scales, strict=True)
    return [s.where(x == 1, old, s.whole(x * _real(old))) for old, x in pairs], scales


def _by_sizes(
    b: Builder, shape: Index, named: Index, wanted: list[Size], policy: str
) -> tuple[list[Size], list[Value]]:
    sizes = b.measured(by_axis(b, named, wanted, shape))
    pairs = zip(shape, sizes, strict=True)
    scales = [
        s.where(new == old, _real(1), _real(new) / _real(s.maximum(old, 1))) for old, new in pairs
    ]
    choose = option(b, policy, {"stretch": None, "not_larger": s.minimum, "not_smaller": s.maximum})
    if choose is None:
        return list(sizes), scales
    common = functools.reduce(choose, (scales[axis] for axis in named))
    scales = by_axis(b, named, [common] * len(named), [_real(1)] * len(shape))
    rounded = [s.whole(common * _real(shape[axis]) + 0.5) for axis in named]
    return by_axis(b, named, rounded, shape), scales


@converts("Upsample")
def upsample(b: Builder, data: Tensor, scales: Setting, mode: str = "nearest") -> Tensor:
    settings: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "opset 10",
    }
    return _resized(
        b, data, None, scales, None, mode=mode.replace("bilinear", "linear"), **settings
    )


@converts("Resize", also=(*_Method.__annotations__, "axes", "keep_aspect_ratio_policy"))
def resize(
    b: Builder,
    data: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    if b.node.opset < 11:  # The scales come second there.
        return upsample(b, data, region, **settings)
    return _resized(b, data, region, scales, sizes, **settings)


def _resized(
    b: Builder,
    data: Tensor,
    region: Setting,
    scales: Setting,
    sizes: Setting,
    axes: Setting = None,
    keep_aspect_ratio_policy: str = "stretch",
    **settings: Any,
) -> Tensor:
    method, rank = _Method(**settings), data.rank
    named = axes_of(b, numbers(axes) or range(rank), rank)
    if wanted := numbers(sizes):
        new, factors = _by_sizes(b, data.shape, named, wanted, keep_aspect_ratio_policy)
    else:
        new, factors = _by_scales(b, data.shape, by_axis(b, named, numbers(scales), [1.0] * rank))
    new = list(b.measured(new))
    # Whatever the scales, other runtimes copy a tensor that keeps its shape and, when they
    # antialias, an axis that keeps its size.
    kept = [x == y for x, y in zip(new, data.shape, strict=True)]
    kept = kept if method.antialias else [s.all_of(kept)] * rank
    factors = [
        factor if s.is_same(factor == 1, True) else s.where(is_kept, _real(1), factor)
        for factor, is_kept in zip(factors, kept, strict=True)
    ]
    starts, ends = [_real(0)] * rank, [_real(1)] * rank
    if method.coordinate_transformation_mode == "tf_crop_and_resize":
        bounds = list(map(_real, numbers(region)))
        starts = by_axis(b, named, bounds[: len(named)], starts)
        ends = by_axis(b, named, bounds[len(named) :], ends)
    columns = data.shape, new, factors, starts, ends
    return method.resize(b, data, [_Axis(*axis) for axis in zip(*columns, strict=True)])
