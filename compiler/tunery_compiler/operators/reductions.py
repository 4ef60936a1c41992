"""Sums, extremes and their positions, and running totals."""

import math
from collections.abc import Callable, Sequence

from tunery_compiler.operators.axes import around, axes_of, axis_of, flags_of, replaced, without
from tunery_compiler.operators.registry import Setting, converts, numbers
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import MAXIMUM, MINIMUM, PRODUCT, SUM, Combiner
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

Axes = Sequence[Size]


def reduced(b: Builder, combiner: Combiner, data: Tensor, axes: Axes) -> Tensor:
    """The axes stay, with a size of 1."""
    if data.dtype == "bool":
        numeric = reduced(b, combiner, data.astype("int32"), axes)
        return b.map(lambda value: value > 0, numeric, dtype="bool")
    if combiner is not SUM and (lanes := _lanes_along_rows(data, axes)):
        # TVM spreads only sums over a vector's lanes by itself.
        *outer, length = data.shape
        columns = reduced(b, combiner, data.reshape((*outer, length // lanes, lanes)), axes)
        return reduced(
            b, combiner, columns.reshape(replaced(columns.shape, data.rank - 1)), [data.rank - 1]
        )
    pairs = list(zip(flags_of(axes, data.rank), data.shape, strict=True))
    return b.reduce(
        combiner,
        [s.where(is_reduced, 1, size) for is_reduced, size in pairs],
        [s.where(is_reduced, size, 1) for is_reduced, size in pairs],
        data.dtype,
        lambda outer, inner: data[[x + y for x, y in zip(outer, inner, strict=True)]],
    )


def _lanes_along_rows(data: Tensor, axes: Axes) -> int:
    """0 unless rows are reduced that fill several vectors."""
    if not s.is_known(*axes, *data.shape) or data.rank - 1 not in axes:
        return 0
    return next((n for n in (16, 8) if data.shape[-1] > n and data.shape[-1] % n == 0), 0)


def mean(b: Builder, data: Tensor, axes: Axes) -> Tensor:
    pairs = zip(flags_of(axes, data.rank), data.shape, strict=True)
    count = math.prod(s.where(is_reduced, size, 1) for is_reduced, size in pairs)
    divide = (lambda x, y: x / y) if s.is_float(data.dtype) else s.truncated_quotient
    divisor = s.cast(s.maximum(count, 1), data.dtype)  # The mean of nothing is left open.
    return b.map(lambda total: divide(total, divisor), reduced(b, SUM, data, axes))


def sum_of(b: Builder, term: Callable[[Value], Value], data: Tensor, axes: Axes) -> Tensor:
    return reduced(b, SUM, b.map(term, data), axes)


def _log_sum_exp(b: Builder, data: Tensor, axes: Axes) -> Tensor:
    data.share()
    peak = reduced(b, MAXIMUM, data, axes)
    shift = b.map(lambda value: s.where(s.absolute(value) < math.inf, value, 0), peak).stored()
    total = reduced(b, SUM, b.map(lambda x, y: s.exp(x - y), data, shift), axes)
    return b.map(lambda x, y: s.log(x) + y, total, shift)


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda b, data, axes: sum_of(b, s.absolute, data, axes),
    "ReduceL2": lambda b, data, axes: b.map(s.sqrt, sum_of(b, lambda x: x * x, data, axes)),
    "ReduceLogSum": lambda b, data, axes: b.map(s.log, reduced(b, SUM, data, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda b, data, axes: reduced(b, MAXIMUM, data, axes),
    "ReduceMean": mean,
    "ReduceMin": lambda b, data, axes: reduced(b, MINIMUM, data, axes),
    "ReduceProd": lambda b, data, axes: reduced(b, PRODUCT, data, axes),
    "ReduceSum": lambda b, data, axes: reduced(b, SUM, data, axes),
    "ReduceSumSquare": lambda b, data, axes: sum_of(b, lambda x: x * x, data, axes),
}
_IN_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@converts(*_REDUCTIONS)
def reduce(
    b: Builder, data: Tensor, axes: Setting = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    named = numbers(axes) or range(0 if noop_with_empty_axes else data.rank)
    chosen, dtype = axes_of(b, named, data.rank, distinct=False), data.dtype
    if b.node.operator in _IN_FLOATS and not s.is_float(dtype):
        data = data.astype("float64")
    result = _REDUCTIONS[b.node.operator](b, data, chosen).astype(dtype)
    return result if keepdims else result.reshape(without(b, data.shape, chosen))


def is_match(value: Value, extreme: Value) -> Value:
    """If a value is NaN, so is the extreme that it went into."""
    return (value == extreme) | s.is_nan(value)


def _position_of(b: Builder, combiner: Combiner, data: Tensor, axis: int, last: bool) -> Tensor:
    data.share()
    extreme, size = reduced(b, combiner, data, [axis]), data.shape[axis]

    def candidate(index: Index) -> Size:
        return s.where(is_match(data[index], extreme.at(index)), index[axis], -1 if last else size)

    return reduced(
        b, MAXIMUM if last else MINIMUM, b.compute(data.shape, "int64", candidate), [axis]
    )


@converts("ArgMax", "ArgMin")
def position_of_extreme(
    b: Builder, data: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis, combiner = axis_of(b, axis, data.rank), MAXIMUM if "Max" in b.node.operator else MINIMUM
    b.require(data.shape[axis] > 0, "the axis is empty")
    result = _position_of(b, combiner, data, axis, bool(select_last_index))
    return result if keepdims else result.reshape(replaced(data.shape, axis))


@converts("Hardmax")
def hardmax(b: Builder, data: Tensor, axis: int | None = None) -> Tensor:
    rows, axis = as_rows(b, data, axis)
    best = _position_of(b, MAXIMUM, rows, axis, last=False)
    return b.compute(rows.shape, data.dtype, lambda i: best.at(i) == i[axis]).reshape(data.shape)


def as_rows(b: Builder, data: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Before opset 13, softmax and its kin take all axes from `axis` on as one."""
    if b.node.opset >= 13:
        return data, axis_of(b, -1 if axis is None else axis, data.rank)
    axis = axis_of(b, 1 if axis is None else axis, data.rank)
    return data.reshape((*data.shape[:axis], math.prod(data.shape[axis:]))), axis


@converts("CumSum", "CumProd")
def running_total(
    b: Builder, data: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    combiner = SUM if b.node.operator == "CumSum" else PRODUCT
    rows = data.reshape(around(data.shape, axis_of(b, axis.number(), data.rank)))
    result, (outer, length, inner) = b.empty(rows.shape, data.dtype), rows.shape
    with b.serial() as code, code.each((outer, length, inner)) as (row, step, column):
        now = length - 1 - step if reverse else step
        here, before = (row, now, column), (row, now + (1 if reverse else -1), column)
        first = s.cast(combiner.start(data.dtype), data.dtype) if exclusive else rows[here]
        later = combiner.join(result[before], rows[before if exclusive else here])
        code.store(result, here, s.guarded(step == 0, first, later))
    return result.reshape(data.shape)
