"""Arithmetic on single numbers. Whatever can be computed now is a plain Python number."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tunery_compiler.tir.program import Expr

Value = Any  # A Scalar or a Python number. Beside a Scalar, a number takes that one's type.
Size = Any  # A Value of type int64.
Index = tuple[Size, ...]


def _both_ways(
    make: Callable[[Expr, Expr], Expr],
) -> tuple[Callable[[Value, Value], Value], Callable[[Value, Value], Value]]:
    return lambda own, other: apply(make, own, other), lambda own, other: apply(make, other, own)


def _difference(x: Expr, y: Expr) -> Expr:
    """TVM would cancel terms in a difference of floats, and so lose their rounding and NaNs."""
    return x + y * tirx.const(-1, y.ty.dtype) if is_float(str(y.ty.dtype)) else x - y


def _floor_quotient(x: Expr, y: Expr) -> Expr:
    """For a positive divisor. TVM's own can fail to compile unless that is a constant."""
    if isinstance(y, tirx.IntImm):
        return tirx.floordiv(x, y)
    return tirx.truncdiv(x, y) - (tirx.truncmod(x, y) < 0).astype(x.ty.dtype)


def _floor_remainder(x: Expr, y: Expr) -> Expr:
    return tirx.floormod(x, y) if isinstance(y, tirx.IntImm) else x - _floor_quotient(x, y) * y


class Scalar:
    """A number that only a run shows. `weight` is the size of its expression.

    A loop's index has the `extent` that it stays below.
    """

    def __init__(self, expression: Expr, weight: int = 1, extent: Size = None) -> None:
        self.expression = expression
        self.weight = weight
        self.extent = extent
        self.dtype = str(expression.ty.dtype)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(_difference)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_quotient)
    __mod__, __rmod__ = _both_ways(_floor_remainder)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)

    def __neg__(self) -> Value:
        return self * -1

    def __eq__(self, other: Value) -> Value:
        if is_same(self, other) and not is_float(self.dtype):
            return True
        if self.dtype == "bool":  # TVM would compare them as floats.
            return cast(self, "int32") == cast(other, "int32")
        return apply(lambda x, y: tirx.expr.EqualOp(x, y).asobject(), self, other)

    def __ne__(self, other: Value) -> Value:
        return negate(self == other)

    def __and__(self, other: Value) -> Value:
        if isinstance(other, bool):
            return self if other else False
        return apply(tirx.And if self.dtype == "bool" else tirx.bitwise_and, self, other)

    def __or__(self, other: Value) -> Value:
        if isinstance(other, bool):
            return True if other else self
        return apply(tirx.Or if self.dtype == "bool" else tirx.bitwise_or, self, other)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("Only a run shows this value.")


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_known(*values: Value) -> bool:
    return not any(isinstance(value, Scalar) for value in values)


def is_plain(value: Value) -> bool:
    """Whether using it takes no arithmetic and reads no tensor."""
    return is_known(value) or isinstance(value.expression, tvm.ir.Var)


def is_same(one: Value, other: Value) -> bool:
    """Whether they are sure to be equal."""
    if is_known(one, other):
        return one == other
    return not is_known(one) and not is_known(other) and one.expression.same_as(other.expression)


def weight_of(*values: Value) -> int:
    return sum(1 if is_known(value) else value.weight for value in values)


def dtype_of(*values: Value) -> str:
    for value in values:
        if isinstance(value, Scalar):
            return value.dtype
    if all(isinstance(value, bool) for value in values):
        return "bool"
    return "float32" if any(isinstance(value, float) for value in values) else "int64"


def expression_of(value: Value, dtype: str = "int64") -> Expr:
    if isinstance(value, Scalar):
        assert value.dtype == dtype, f"{value.dtype} where {dtype} is needed"
        return value.expression
    if is_float(dtype):
        return tirx.const(float(value), dtype)
    assert value == int(value)
    # Python's integers do not wrap round by themselves.
    return tirx.const(
        (int(value) + 2**63) % 2**64 - 2**63 if dtype == "int64" else int(value), dtype
    )


def _result(expression: Expr, weight: int) -> Value:
    if isinstance(expression, tirx.IntImm):
        if str(expression.ty.dtype) == "bool":
            return bool(expression.value)
        if str(expression.ty.dtype) == "int64":
            return int(expression.value)
    return Scalar(expression, weight)


def apply(make: Callable[..., Expr], *values: Value) -> Value:
    """One of TVM's functions, on values of one type."""
    dtype = dtype_of(*values)
    return _result(make(*(expression_of(v, dtype) for v in values)), 1 + weight_of(*values))


def cast(value: Value, dtype: str) -> Value:
    if is_known(value):
        return _result(expression_of(value != 0 if dtype == "bool" else value, dtype), 1)
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return value != 0
    if "float16" in (value.dtype, dtype) and "float32" not in (value.dtype, dtype):
        value = cast(value, "float32")  # Other ways need a library that artifacts lack.
    return apply(lambda x: x.astype(dtype), value)


def negate(condition: Value) -> Value:
    # TVM would rewrite "not x < y" to "y <= x", which is false for NaN.
    return not condition if is_known(condition) else cast(condition, "int32") == 0


def _choose(make: Callable[..., Expr], condition: Value, chosen: Value, otherwise: Value) -> Value:
    if is_known(condition):
        return chosen if condition else otherwise
    if is_same(chosen, otherwise):
        return chosen
    dtype = dtype_of(chosen, otherwise)
    sides = expression_of(chosen, dtype), expression_of(otherwise, dtype)
    return _result(make(condition.expression, *sides), weight_of(condition, chosen, otherwise))


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """It computes both sides, and so vectorises."""
    return _choose(tirx.Select, condition, chosen, otherwise)


def guarded(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """It computes only the side that it gives. The other may read outside a tensor."""
    return _choose(tirx.if_then_else, condition, chosen, otherwise)


def broadcast_place(place: Size, size: Size) -> Size:
    """Where `place` lies in an axis that has `size`, which is 1 or that of the index's own."""
    is_alike = not is_known(place) and is_same(place.extent, size)
    return place if is_alike else where(size == 1, 0, place)


def pick(values: Sequence[Value], position: Size) -> Value:
    """The last one, if there is no such position."""
    result = values[-1]
    for number, value in enumerate(values[:-1]):
        result = where(position == number, value, result)
    return result


def is_nan(value: Value) -> Value:
    if dtype_of(value) != "float32":
        return is_float(dtype_of(value)) and apply(tirx.isnan, value)
    bits = apply(
        lambda x: tirx.reinterpret("int32", x), value
    )  # TVM's own test is never vectorised.
    return (bits & 0x7FFFFFFF) > 0x7F800000


def maximum(one: Value, other: Value) -> Value:
    """NaN wins."""
    if is_float(dtype_of(one, other)):
        return where((one > other) | (not is_known(one) and is_nan(one)), one, other)
    return apply(tirx.max, one, other)


def minimum(one: Value, other: Value) -> Value:
    """NaN wins."""
    if is_float(dtype_of(one, other)):
        return where((one < other) | (not is_known(one) and is_nan(one)), one, other)
    return apply(tirx.min, one, other)


def clamp(value: Value, low: Value, high: Value) -> Value:
    return minimum(high, maximum(low, value))


def whole(value: Value, bound: float = 2.0**40) -> Size:
    """A float without its fraction. Beyond `bound`, and for NaN, it is a number at the bound."""
    return cast(where(value > -bound, where(value < bound, value, bound), -bound), "int64")


def is_within(value: Value, start: Value, stop: Value) -> Value:
    return (value >= start) & (value < stop)


def all_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, conditions, True)


def any_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(operator.or_, conditions, False)


def count_of(conditions: Iterable[Value]) -> Size:
    return sum(where(condition, 1, 0) for condition in conditions)


def ceil_divide(total: Size, size: Size) -> Size:
    return (total + size - 1) // size


def limits(dtype: str) -> tuple[Value, Value]:
    """The least and the greatest value of a type."""
    if dtype == "bool":
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def flat(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    position = 0
    for place, size in zip(index, shape, strict=True):
        position = position * size + place
    return position


def unflat(position: Size, shape: Sequence[Size]) -> Index:
    index: list[Size] = []
    for size in reversed(shape[1:]):
        index.append(position % size)
        position = position // size
    return (position, *reversed(index))[: len(shape)]


def function(name: str) -> Callable[..., Value]:
    """One that TVM has."""
    return functools.partial(apply, getattr(tirx, name))


def from_libm(name: str) -> Callable[..., Value]:
    """For those that TVM lacks, or spells out inexactly."""

    def call(*arguments: Expr) -> Expr:
        dtype = str(arguments[0].ty.dtype)
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *arguments)

    return functools.partial(apply, call)


absolute, floor, ceil, sqrt = map(function, ("abs", "floor", "ceil", "sqrt"))
exp, log, tanh, sigmoid, erf = map(function, ("exp", "log", "tanh", "sigmoid", "erf"))
rounded, truncated_quotient = map(function, ("nearbyint", "truncdiv"))
log1p, expm1, power = map(from_libm, ("log1p", "expm1", "pow"))
