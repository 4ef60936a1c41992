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

# Equal terms all round the same way, so a longer float32 sum drifts. It is taken in float64.
_LONGEST_SUM = 1024
_LONGEST_MEAN = 64  # A model may subtract it from its terms, which leaves only its error.
_FEWEST_LANES = 8


def sum_type(dtype: str, count: Size, longest: int = _LONGEST_SUM) -> str:
    """The type in which so many terms are added up."""
    is_short = s.is_known(count) and count <= longest
    return "float64" if s.is_float(dtype) and not is_short else dtype


def summed(
    b: Builder,
    shape: Sequence[Size],
    extents: Sequence[Size],
    dtype: str,
    term: Callable[[Index, Index], Value],
) -> Tensor:
    """Like `Builder.reduce`, for a sum that may be long."""
    return b.reduce(SUM, shape, extents, sum_type(dtype, math.prod(extents)), term).astype(dtype)


def reduced(b: Builder, combiner: Combiner, data: Tensor, axes: Axes) -> Tensor:
    """The axes stay, with a size of 1."""
    if data.dtype == "bool":
        numeric = reduced(b, combiner, data.astype("int32"), axes)
        return b.map(lambda value: value > 0, numeric, dtype="bool")
    if combiner is not SUM and (lanes := _lanes_along_rows(data, axes)):
        # TVM spreads only sums over a GPU's threads by itself.
        *outer, length = data.shape
        columns = reduced(b, combiner, data.reshape((*outer, length // lanes, lanes)), axes)
        return reduced(
            b, combiner, columns.reshape(replaced(columns.shape, data.rank - 1)), [data.rank - 1]
        )
    if combiner is SUM:
        dtype = sum_type(data.dtype, _count(data, axes))
        return _total(b, data, axes, dtype).astype(data.dtype)
    return _reduced_in(b, combiner, data, axes, data.dtype)


def _reduced_in(b: Builder, combiner: Combiner, data: Tensor, axes: Axes, dtype: str) -> Tensor:
    pairs = list(zip(flags_of(axes, data.rank), data.shape, strict=True))
    return b.reduce(
        combiner,
        [s.where(is_reduced, 1, size) for is_reduced, size in pairs],
        [s.where(is_reduced, size, 1) for is_reduced, size in pairs],
        dtype,
        lambda outer, inner: data[[x + y for x, y in zip(outer, inner, strict=True)]],
    )


def _total(b: Builder, data: Tensor, axes: Axes, dtype: str) -> Tensor:
    """To save widening each term, they are first added in pairs, which is exact for equal ones."""
    for _ in range(2 if dtype != data.dtype else 0):
        data = _in_pairs(b, data, axes)
    return _reduced_in(b, SUM, data, axes, dtype)


def _in_pairs(b: Builder, data: Tensor, axes: Axes) -> Tensor:
    """The halves of one of the axes added up, if that leaves rows of whole vectors."""
    for axis in sorted(axes) if s.is_known(*axes, *data.shape) else ():
        half, is_odd = divmod(data.shape[axis], 2)
        if not is_odd and (math.prod(data.shape[axis + 1 :]) > 1 or half % _FEWEST_LANES == 0):
            break
    else:
        return data
    return b.compute(
        replaced(data.shape, axis, half),
        data.dtype,
        lambda index: data[index] + data[replaced(index, axis, index[axis] + half)],
    )


def _count(data: Tensor, axes: Axes) -> Size:
    pairs = zip(flags_of(axes, data.rank), data.shape, strict=True)
    return math.prod(s.where(is_reduced, size, 1) for is_reduced, size in pairs)


def _lanes_along_rows(data: Tensor, axes: Axes) -> int:
    """0 unless rows are reduced that fill several vectors."""
    if not s.is_known(*axes, *data.shape) or data.rank - 1 not in axes:
        return 0
    return next((n for n in (16, 8) if data.shape[-1] > n and data.shape[-1] % n == 0), 0)


def mean(b: Builder, data: Tensor, axes: Axes) -> Tensor:
    count = _count(data, axes)
    total = _total(b, data, axes, sum_type(data.dtype, count, _LONGEST_MEAN))
    return _divided(b, total, count).astype(data.dtype)


def float64_mean(b: Builder, data: Tensor, axes: Axes) -> Tensor:
    return _divided(b, _reduced_in(b, SUM, data, axes, "float64"), _count(data, axes))


def _divided(b: Builder, total: Tensor, count: Size) -> Tensor:
    divide = (lambda x, y: x / y) if s.is_float(total.dtype) else s.truncated_quotient
    divisor = s.cast(s.maximum(count, 1), total.dtype)  # The mean of nothing is left open.
    return b.map(lambda value: divide(value, divisor), total)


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
    dtype = sum_type(data.dtype, length) if combiner is SUM else data.dtype
    totals = b.empty([inner], dtype)
    with b.serial() as code, code.loop(outer) as row:
        code.fill(totals, lambda _: combiner.start(dtype))
        with code.each((length, inner)) as (step, column):
            here = row, length - 1 - step if reverse else step, column
            before = code.let(totals[column])
            after = code.let(combiner.join(before, s.cast(rows[here], dtype)))
            code.store(totals, column, after)
            code.store(result, here, before if exclusive else after)
    return result.reshape(data.shape)
