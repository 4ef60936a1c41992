"""Operators that pick elements by their values. Most have results whose size depends on data."""

import math

from tunery_compiler.kernels.routines.top_k import TopK
from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.indexing import take
from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Size, Value
from tunery_compiler.tensors.serial import Code
from tunery_compiler.tensors.tensor import Tensor


@converts("TopK")
def top_k(
    b: Builder, data: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    """The results are always sorted."""
    axis, count = axis_of(b, axis, data.rank), k.number() if isinstance(k, Tensor) else k
    b.require(s.is_within(count, 0, data.shape[axis] + 1), "k is out of range")
    order = list(range(data.rank))
    order[axis], order[-1] = order[-1], order[axis]
    rows = data.transpose(order)
    shape = b.measured((*rows.shape[:-1], count))
    results = [b.empty(shape, dtype) for dtype in (data.dtype, "int64")]
    if not results[0].is_empty:
        b.routine(TopK(largest=bool(largest)), [rows, *results])
    return tuple(result.transpose(order) for result in results)


def _true_positions(b: Builder, flags: Tensor) -> Tensor:
    """Among its elements, counted in order."""
    flags = flags.reshape([flags.size])
    positions, found = b.empty(flags.shape, "int64"), b.empty((), "int64")
    with b.serial() as code:
        count = code.variable(0)
        with code.loop(flags.size) as position, code.when(s.cast(flags[position], "bool")):
            code.store(positions, count.get(), position)
            count.add(1)
        code.store(found, (), count.get())
    return b.view(positions, [found[()]])


@converts("NonZero")
def non_zero(b: Builder, data: Tensor) -> Tensor:
    positions, shape = _true_positions(b, data), [s.maximum(n, 1) for n in data.shape or [1]]
    return b.compute(
        (len(shape), positions.size),
        "int64",
        lambda i: s.pick(s.unflat(positions[i[1]], shape), i[0]),
    )


@converts("Compress")
def compress(b: Builder, data: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    data, axis = (
        (data.reshape([data.size]), 0) if axis is None else (data, axis_of(b, axis, data.rank))
    )
    b.require(condition.rank == 1, "the condition is not a list")
    within = b.view(condition, [s.minimum(condition.size, data.shape[axis])])
    return take(b, data, _true_positions(b, within), axis)


def _comparison(code: Code, rows: Tensor, one: Size, other: Size) -> Value:
    """Below zero if the first row comes first, and zero if they are equal. NaN comes last."""
    order, column = code.variable(0), code.variable(0)
    with code.as_long_as((order.get() == 0) & (column.get() < rows.shape[1])):
        x, y = (code.let(rows[row, column.get()]) for row in (one, other))
        later, earlier = (x > y) | s.is_nan(x), (x < y) | s.is_nan(y)
        order.set(s.count_of([later]) - s.count_of([earlier]))
        column.add(1)
    return code.let(order.get())


def _sorted_order(b: Builder, rows: Tensor) -> Tensor:
    """By merging, so that equal rows keep their order."""
    count = rows.shape[0]
    order, merged = b.empty([count], "int64"), b.empty([count], "int64")
    with b.serial() as code:
        code.fill(order, lambda index: index[0])
        width = code.variable(1)
        with code.as_long_as(width.get() < count):
            with code.loop(s.ceil_divide(count, 2 * width.get())) as run:
                start, middle, end = (
                    code.let(s.minimum((2 * run + n) * width.get(), count)) for n in range(3)
                )
                left, right = code.variable(start), code.variable(middle)
                with code.loop(end - start) as place:
                    takes_left = code.variable(s.count_of([left.get() < middle]))
                    with code.when((left.get() < middle) & (right.get() < end)):
                        sign = _comparison(code, rows, order[left.get()], order[right.get()])
                        takes_left.set(s.count_of([sign <= 0]))
                    source = s.where(takes_left.get() > 0, left.get(), right.get())
                    code.store(merged, start + place, order[source])
                    left.add(takes_left.get())
                    right.add(1 - takes_left.get())
            code.fill(order, merged.__getitem__)
            width.add(width.get())
    return order


@converts("Unique")
def unique(
    b: Builder, data: Tensor, axis: int | None = None, sorted: int = 1
) -> tuple[Tensor, ...]:
    data, axis = (
        (data.reshape([data.size]), 0) if axis is None else (data, axis_of(b, axis, data.rank))
    )
    data.share()
    count, width = data.shape[axis], math.prod(replaced(data.shape, axis))
    rows = data.transpose([axis, *replaced(range(data.rank), axis)]).reshape((count, width))
    order, found = _sorted_order(b, rows), b.empty((), "int64")
    # A row's leader is the first that equals it, and a leader's rank its place in the result.
    leaders, ranks, firsts, counts = (b.empty([count], "int64") for _ in range(4))
    with b.serial() as code:
        with code.loop(count) as place:
            row, previous = order[place], order[s.maximum(place - 1, 0)]
            is_new = (place == 0) | (_comparison(code, rows, previous, row) != 0)
            code.store(leaders, row, s.where(is_new, row, leaders[previous]))
        total = code.variable(0)
        with code.loop(count) as place:
            row = order[place] if sorted else place
            with code.when(leaders[row] == row):
                code.store(ranks, row, total.get())
                code.store(firsts, total.get(), row)
                code.store(counts, total.get(), 0)
                total.add(1)
            code.store(counts, ranks[leaders[row]], counts[ranks[leaders[row]]] + 1)
        code.store(found, (), total.get())
    shape = b.measured([found[()]])
    firsts = b.view(firsts, shape)
    return take(b, data, firsts, axis), firsts, take(b, ranks, leaders, 0), b.view(counts, shape)
