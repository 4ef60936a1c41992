"""Operators that cut tensors, join them or pad them."""

import itertools
from collections.abc import Callable, Sequence

from tunery_compiler.operators.axes import axes_of, axis_of, by_axis, from_end, mirrored, replaced
from tunery_compiler.operators.registry import Setting, converts, numbers, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import MOST_ELEMENTS, MOST_OPERANDS, Builder
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

_FAR = 2**40  # Past the end of any axis, and yet safe to compute with.
_PADDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "edge": lambda position, size: s.clamp(position, 0, size - 1),
    "reflect": mirrored,
    "wrap": lambda position, size: position % s.maximum(size, 1),
}


def part(b: Builder, data: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    """It must lie within `data`."""
    (start,) = b.fixed(start)
    shape = replaced(data.shape, axis, length)
    return b.compute(shape, data.dtype, lambda i: data[replaced(i, axis, start + i[axis])])


@converts("Concat")
def concatenate(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    axis = axis_of(b, axis, first.rank)
    for each in parts:
        b.require(each.rank == first.rank, "the parts differ in rank")
        b.require_shape(each.shape, replaced(first.shape, axis, each.shape[axis]), "a part")
    filled = [each for each in parts if not s.is_same(each.shape[axis], 0)] or [first]
    if len(filled) > MOST_OPERANDS:
        groups = (filled[n : n + MOST_OPERANDS] for n in range(0, len(filled), MOST_OPERANDS))
        return concatenate(b, *(concatenate(b, *g, axis=axis).stored() for g in groups), axis=axis)
    starts = b.fixed(0, *itertools.accumulate(each.shape[axis] for each in filled))

    def element(index: Index, low: int = 0, high: int = len(filled)) -> Value:
        if high - low == 1:
            return filled[low][replaced(index, axis, index[axis] - starts[low])]
        middle = (low + high) // 2
        is_early = index[axis] < starts[middle]
        if s.is_known(is_early):
            return element(index, low, middle) if is_early else element(index, middle, high)
        return s.guarded(is_early, element(index, low, middle), element(index, middle, high))

    return b.compute(replaced(first.shape, axis, starts[-1]), first.dtype, element)


def parts_of(b: Builder, data: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    total = data.shape[axis]
    fits = s.all_of(s.is_within(size, 0, total + 1) for size in sizes) & (sum(sizes) == total)
    b.require(fits, "the parts' sizes do not add up to that of the axis")
    data.share()
    starts = itertools.accumulate(sizes, initial=0)
    return [part(b, data, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@converts("Split")
def split(
    b: Builder, data: Tensor, split: Setting = None, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    axis, count = axis_of(b, axis, data.rank), b.node.outputs
    if not (sizes := numbers(split)):
        total = data.shape[axis]
        size = s.ceil_divide(total, count)
        b.require(bool(num_outputs) | (size * count == total), "the parts cannot be equal")
        sizes = [s.clamp(total - n * size, 0, size) for n in range(count)]
    b.require(len(sizes) == count, f"{len(sizes)} sizes are given for {count} parts")
    return tuple(parts_of(b, data, axis, sizes))


def _span(start: Size, stop: Size, step: Size, size: Size) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""
    if all(map(s.is_same, (start, stop, step), (0, _FAR, 1))):
        return 0, size
    start, stop = (from_end(s.clamp(bound, -_FAR, _FAR), size) for bound in (start, stop))
    last = s.where(step < 0, size - 1, size)
    start, stop = s.clamp(start, 0, last), s.clamp(stop, s.where(step < 0, -1, 0), last)
    distance = s.where(step < 0, start - stop, stop - start)
    return start, s.maximum(s.ceil_divide(distance, s.absolute(step)), 0)


def _of_one_length(b: Builder, data: Tensor, settings: list[Setting]) -> list[Setting]:
    """One whose length depends on data must have that of the others. A list has only one axis."""
    sizes = [each.size for each in settings if isinstance(each, Tensor)] + [1] * (data.rank == 1)
    length = next(filter(s.is_known, sizes), None)
    return [
        each.reshape([length])
        if isinstance(each, Tensor) and length and not s.is_known(each.size)
        else each
        for each in settings
    ]


@converts("Slice")
def slice_(
    b: Builder,
    data: Tensor,
    starts: Setting,
    ends: Setting,
    axes: Setting = None,
    steps: Setting = None,
) -> Tensor:
    starts, ends, axes, steps = _of_one_length(b, data, [starts, ends, axes, steps])
    firsts, rank = numbers(starts), data.rank
    named = axes_of(b, numbers(axes) or range(len(firsts)), rank)
    given = [s.clamp(step, -_FAR, _FAR) for step in numbers(steps)] or [1] * len(firsts)
    b.require(s.all_of(step != 0 for step in given), "a step is 0")
    strides = b.fixed(*by_axis(b, named, given, [1] * rank))
    lows = b.fixed(*by_axis(b, named, firsts, [0] * rank))
    highs = b.fixed(*by_axis(b, named, numbers(ends), [_FAR] * rank))
    spans = [_span(*axis) for axis in zip(lows, highs, strides, data.shape, strict=True)]
    offsets = b.fixed(*(start for start, _ in spans))
    return b.compute(
        [length for _, length in spans],
        data.dtype,
        lambda index: data[[offsets[n] + index[n] * strides[n] for n in range(rank)]],
    )


@converts("Pad")
def pad(
    b: Builder,
    data: Tensor,
    pads: Setting,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    amounts, rank = numbers(pads), data.rank
    named = axes_of(b, numbers(axes) or range(rank), rank)
    is_sane = s.all_of(s.is_within(n, -MOST_ELEMENTS, MOST_ELEMENTS) for n in amounts)
    b.require(is_sane, "a padding is out of range")
    sides = amounts[: len(named)], amounts[len(named) :]
    before, after = (b.fixed(*by_axis(b, named, side, [0] * rank)) for side in sides)
    shape = [before[n] + data.shape[n] + after[n] for n in range(rank)]
    changed = [n for n in range(rank) if not (s.is_same(before[n], 0) and s.is_same(after[n], 0))]

    if mode == "constant":
        outside = filler if filler and not filler.is_empty else b.constant(value, data.dtype)
        outside = outside.reshape(())

        def element(index: Index) -> Value:
            source = [index[n] - before[n] for n in range(rank)]
            is_inside = s.all_of(s.is_within(source[n], 0, data.shape[n]) for n in changed)
            return s.guarded(is_inside, data[source], outside[()])

        return b.compute(shape, data.dtype, element)

    # A negative padding cuts first, and what is left is then repeated.
    fold = option(b, mode, _PADDINGS)
    kept = [data.shape[n] + s.minimum(before[n], 0) + s.minimum(after[n], 0) for n in range(rank)]
    b.require(
        s.all_of((kept[n] > 0) | (shape[n] == 0) for n in changed), "nothing is left to repeat"
    )

    def origin(position: Size, n: int) -> Size:
        return fold(position - s.maximum(before[n], 0), kept[n]) - s.minimum(before[n], 0)

    return b.compute(
        shape,
        data.dtype,
        lambda i: data[[origin(i[n], n) if n in changed else i[n] for n in range(rank)]],
    )


@converts("Trilu")
def triangle(b: Builder, data: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    offset = k.number() if k else 0

    def element(index: Index) -> Value:
        diagonal = index[-1] - index[-2]
        return s.where(diagonal >= offset if upper else diagonal <= offset, data[index], 0)

    return b.compute(data.shape, data.dtype, element)
