"""Axes, which a model may name only at run time."""

import math
from collections.abc import Sequence

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Size, Value


def axis_of(b: Builder, axis: Size, rank: int) -> Size:
    """Counted from the first."""
    b.require(s.is_within(axis, -rank, rank), f"an axis is outside the range {-rank} to {rank - 1}")
    return s.where(axis < 0, axis + rank, axis)


def axes_of(b: Builder, axes: Sequence[Size], rank: int, distinct: bool = True) -> Index:
    found = b.fixed(*(axis_of(b, axis, rank) for axis in axes))
    if distinct:
        repeats = (one == other for n, one in enumerate(found) for other in found[:n])
        b.require(s.negate(s.any_of(repeats)), "an axis is named twice")
    return found


def flags_of(axes: Sequence[Size], rank: int) -> list[Value]:
    return [s.any_of(axis == own for axis in axes) for own in range(rank)]


def by_axis(
    b: Builder, axes: Sequence[Size], values: Sequence[Value], defaults: Sequence[Value]
) -> list[Value]:
    """For each of a tensor's axes, its value if it is among `axes`, else its default."""
    b.require(len(values) == len(axes), f"{len(values)} settings are given for {len(axes)} axes")
    results = list(defaults)
    for axis, value in zip(axes, values, strict=True):
        results = [s.where(axis == own, value, old) for own, old in enumerate(results)]
    return results


def without(b: Builder, shape: Sequence[Size], axes: Sequence[Size]) -> list[Size]:
    flags = flags_of(axes, len(shape))
    if s.is_known(*flags):
        return [size for size, is_dropped in zip(shape, flags, strict=True) if not is_dropped]
    b.require(s.count_of(flags) == len(axes), "an axis is named twice")
    places = [s.where(flags[n], -1, n - s.count_of(flags[:n])) for n in range(len(shape))]
    return by_axis(b, places, shape, [0] * (len(shape) - len(axes)))


def around(shape: Sequence[Size], axis: Size) -> Index:
    """The number of elements before the axis, along it, and after it."""
    outer = math.prod(s.where(n < axis, size, 1) for n, size in enumerate(shape))
    inner = math.prod(s.where(n > axis, size, 1) for n, size in enumerate(shape))
    return outer, s.pick(shape, axis), inner


def replaced(values: Sequence[Size], axis: int, *new: Size) -> Index:
    return (*values[:axis], *new, *values[axis + 1 :])


def from_end(position: Value, size: Size) -> Size:
    position = s.cast(position, "int64")
    return s.where(position < 0, position + size, position)


def mirrored(position: Size, size: Size, repeats_edge: bool = False) -> Size:
    """Where `position` lies in an axis that is reflected at both ends."""
    period = s.maximum(2 * size if repeats_edge else 2 * size - 2, 1)
    return s.minimum(position % period, period - repeats_edge - position % period)
