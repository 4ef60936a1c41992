"""Arithmetic, logic and casts."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import tirx

from tunery_compiler.kernels.micro.conversions import BFLOAT16_BITS, converted, widened
from tunery_compiler.operators import wrapping
from tunery_compiler.operators.registry import converts, option, type_named
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import MOST_OPERANDS, Builder
from tunery_compiler.tensors.scalars import Value
from tunery_compiler.tensors.tensor import Tensor
from tunery_compiler.tir.program import Expr


def _sign(x: Value) -> Value:
    one = s.cast(1, s.dtype_of(x))
    return s.where(x > 0, one, x if s.dtype_of(x).startswith("u") else s.where(x < 0, -one, x))


def _in_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x if s.is_float(s.dtype_of(x)) else s.cast(x, "float64"))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Abs": s.absolute,
    "Add": wrapping.add,
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": s.function("bitwise_not"),
    "BitwiseOr": operator.or_,
    "BitwiseXor": s.function("bitwise_xor"),
    "Ceil": s.ceil,
    "Cos": s.function("cos"),
    "Erf": _in_floats(s.erf),
    "Exp": s.exp,
    "Expm1": s.expm1,
    "Floor": s.floor,
    "Log": s.log,
    "Log1p": s.log1p,
    "Mul": wrapping.multiply,
    "Neg": operator.neg,
    "Not": s.negate,
    "Or": operator.or_,
    "Reciprocal": lambda x: 1 / x,
    "Round": s.rounded,
    "Sigmoid": s.sigmoid,
    "Sign": _sign,
    "Sin": s.function("sin"),
    "Sqrt": s.sqrt,
    "Sub": operator.sub,
    "Tanh": s.tanh,
    "Xor": operator.ne,
    **{
        name: s.from_libm(name.lower())
        for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan")
    },
}
_JOINS: dict[str, Callable[[Value, Value], Value]] = {
    "Max": s.maximum,
    "Mean": operator.add,
    "Min": s.minimum,
    "Sum": operator.add,
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ROOTS_AND_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _in_floats(s.sqrt),
}


@converts(*_FUNCTIONS)
def function(b: Builder, *inputs: Tensor) -> Tensor:
    return b.map(_FUNCTIONS[b.node.operator], *inputs)


@converts(*_JOINS)
def join(b: Builder, total: Tensor, *others: Tensor) -> Tensor:
    join = _JOINS[b.node.operator]
    # A maximum names its first operand several times, so a long one would grow exponentially.
    most = MOST_OPERANDS if join is operator.add else 2
    for first in range(0, len(others), most):
        group = total.stored() if first else total, *others[first : first + most]
        total = b.map(lambda *values: functools.reduce(join, values), *group)
    return b.map(lambda x: x / (1 + len(others)), total) if b.node.operator == "Mean" else total


@converts(*_COMPARISONS)
def compare(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    holds = _COMPARISONS[b.node.operator]

    def element(x: Value, y: Value) -> Value:
        # TVM's logic knows no NaN: it takes x == x, and x < y or x >= y, to be true.
        return s.cast(holds(x, y) & s.negate(s.is_nan(x)), "int32")

    return b.map(element, left, right, dtype="bool")


@converts("IsNaN")
def is_nan(b: Builder, data: Tensor) -> Tensor:
    return b.map(s.is_nan, data, dtype="bool")


@converts("Identity")
def identity(b: Builder, data: Tensor) -> Tensor:
    return data


@converts("Where")
def where(b: Builder, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return b.map(s.where, condition, chosen, otherwise, dtype=chosen.dtype)


@converts("IsInf")
def is_inf(b: Builder, data: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    return b.map(lambda x: s.any_of(x == each for each in wanted), data, dtype="bool")


@converts("Cast")
def cast(b: Builder, data: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two settings concern only 8-bit floats."""
    dtype = type_named(to)
    if s.is_float(data.dtype) and dtype == "uint64":
        # CPUs differ in what they make of a negative number. This way it wraps round on all.
        wrapped = data.astype("int64").astype(dtype)
        return b.map(lambda x, y: s.where(x < 0, y, s.cast(x, dtype)), data, wrapped, dtype=dtype)
    if s.is_float(data.dtype) and "int" in dtype and dtype not in ("int32", "int64"):
        data = data.astype("int64")  # A number that is out of range then wraps round, as in C.
    return data.astype(dtype)


def in_bfloat16(b: Builder, data: Tensor) -> Tensor:
    def rounded(value: Expr) -> Expr:
        return widened("float32", converted(BFLOAT16_BITS, value))

    return b.map(lambda x: s.apply(rounded, x), data)


@converts("BitCast")
def bit_cast(b: Builder, data: Tensor, to: int) -> Tensor:
    dtype = type_named(to)
    b.require(np.dtype(dtype).itemsize == np.dtype(data.dtype).itemsize, "the widths differ")
    if "bool" in (dtype, data.dtype):
        return data.astype(dtype)
    return b.map(lambda x: s.apply(lambda v: tirx.reinterpret(dtype, v), x), data, dtype=dtype)


def _checked_divisor(b: Builder, divisor: Tensor) -> Tensor:
    b.require_each(divisor, lambda value: value != 0, "an integer is divided by zero")
    return divisor


def _quotient(x: Value, y: Value) -> Value:
    if s.dtype_of(x, y).startswith("u"):
        return s.truncated_quotient(x, y)
    return s.guarded(y == -1, 0 - x, s.truncated_quotient(x, y))  # The least integer would trap.


@converts("Div")
def divide(b: Builder, dividend: Tensor, divisor: Tensor) -> Tensor:
    if s.is_float(dividend.dtype):
        return b.map(operator.truediv, dividend, divisor)
    return b.map(_quotient, dividend, _checked_divisor(b, divisor))


@converts("Mod")
def modulo(b: Builder, dividend: Tensor, divisor: Tensor, fmod: int = 0) -> Tensor:
    is_float = s.is_float(dividend.dtype)

    def remainder(x: Value, y: Value) -> Value:
        rest = s.from_libm("fmod")(x, y) if is_float else x - _quotient(x, y) * y
        if fmod:
            return rest
        is_opposed = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
        rest = s.where(is_opposed, rest + y, rest)
        return s.from_libm("copysign")(rest, y) if is_float else rest

    return b.map(remainder, dividend, divisor if is_float else _checked_divisor(b, divisor))


@converts("Pow")
def power(b: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    number = exponent.data.item() if exponent.data is not None and exponent.size == 1 else math.nan
    if simple := _ROOTS_AND_POWERS.get(number):
        return b.map(lambda x, _: simple(x), base, exponent)
    dtype = "float32" if base.dtype == exponent.dtype == "float32" else "float64"
    return b.map(lambda x, y: s.power(s.cast(x, dtype), s.cast(y, dtype)), base, exponent)


@converts("BitShift")
def bit_shift(b: Builder, data: Tensor, amounts: Tensor, direction: str) -> Tensor:
    shift = s.function(option(b, direction, {"LEFT": "shift_left", "RIGHT": "shift_right"}))
    last = 8 * np.dtype(data.dtype).itemsize - 1

    def shifted(x: Value, amount: Value) -> Value:
        emptied = shift(shift(x, last), 1)
        return s.where((amount >= 0) & (amount <= last), shift(x, amount & last), emptied)

    return b.map(shifted, data, amounts)


@converts("Clip")
def clip(
    b: Builder, data: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    limits = np.finfo(data.dtype) if s.is_float(data.dtype) else np.iinfo(data.dtype)
    bounds = (limits.min if min is None else min, limits.max if max is None else max)
    low, high = (x if isinstance(x, Tensor) else b.constant(x, data.dtype) for x in bounds)
    return b.map(s.clamp, data, low.reshape(()), high.reshape(()))
