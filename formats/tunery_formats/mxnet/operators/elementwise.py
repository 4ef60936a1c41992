"""Arithmetic, comparisons and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, expect_shape
from tunery_formats.mxnet.operators.registry import numbered, operator
from tunery_formats.mxnet.sizes import Size

_Unary = Callable[[Tensor], Tensor]
_Binary = Callable[[Tensor, Tensor], Tensor]


def _same(op_type: str) -> Callable[..., Tensor]:
    return lambda first, *others: first.apply(op_type, *others)


def _signed(x: Tensor, magnitude: _Unary) -> Tensor:
    return x.apply("Sign") * magnitude(x.apply("Abs"))


def _nearest(x: Tensor, rounds_up: str) -> Tensor:
    floor = x.apply("Floor")
    return floor + (x - floor).apply(rounds_up, 0.5).cast(x.dtype)


def _cube_root(x: Tensor) -> Tensor:
    return _signed(x, lambda size: size.apply("Pow", 1 / 3))


def over_root(x: Tensor, size: Size) -> Tensor:
    return x / x.graph.size(size).cast("float64").apply("Sqrt").cast(x.dtype)


def _log1p(x: Tensor) -> Tensor:
    return (x.apply("Abs") < 1e-3).where(x - x * x * 0.5, (x + 1).apply("Log"))


def _expm1(x: Tensor) -> Tensor:
    return (x.apply("Abs") < 1e-3).where(x + x * x * 0.5, x.apply("Exp") - 1)


_UNARY: dict[str, _Unary] = {
    **{
        name: _same(name.capitalize())
        for name in (
            *("abs", "ceil", "cos", "cosh", "erf", "exp", "floor", "log", "reciprocal", "relu"),
            *("sigmoid", "sign", "sin", "sinh", "softsign", "sqrt", "tan", "tanh"),
        )
    },
    **{f"arc{name}": _same(f"A{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "negative": _same("Neg"),
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.apply("Sqrt").apply("Reciprocal"),
    "cbrt": _cube_root,
    "rcbrt": lambda x: _cube_root(x).apply("Reciprocal"),
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log10": lambda x: x.apply("Log") / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    # ONNX rounds a half to the even number, and neither of MXNet's operators does.
    "round": lambda x: _signed(x, lambda size: _nearest(size, "GreaterOrEqual")),
    "rint": lambda x: _nearest(x, "Greater"),
    "trunc": lambda x: _signed(x, _same("Floor")),
    "fix": lambda x: _signed(x, _same("Floor")),
    "logical_not": lambda x: x.apply("Equal", 0).cast(x.dtype),
    "_contrib_div_sqrt_dim": lambda x: over_root(x, x.shape[-1]),
}


def modulo(a: Tensor, b: Tensor) -> Tensor:
    """With the divisor's sign, and 0 for a divisor of 0."""
    is_zero = b.apply("Equal", 0)
    rest = a.apply("Mod", is_zero.where(1, b), fmod=1)
    has_other_sign = (rest < 0).apply("Xor", b < 0) & ~rest.apply("Equal", 0)
    return is_zero.where(0, has_other_sign.where(rest + b, rest))


def _comparison(op_type: str) -> _Binary:
    return lambda a, b: a.apply(op_type, b).cast(a.dtype)


def _logical(op_type: str) -> _Binary:
    return lambda a, b: a.cast(bool).apply(op_type, b.cast(bool)).cast(a.dtype)


# By the name that `broadcast_NAME`, `_NAME` and `_NAME_scalar` share.
_BINARY: dict[str, _Binary] = {
    "plus": _same("Add"),
    "minus": _same("Sub"),
    "mul": _same("Mul"),
    "div": _same("Div"),
    "mod": modulo,
    "power": _same("Pow"),
    "maximum": _same("Max"),
    "minimum": _same("Min"),
    "hypot": lambda a, b: (a * a + b * b).apply("Sqrt"),
    "equal": _comparison("Equal"),
    "not_equal": lambda a, b: (~a.apply("Equal", b)).cast(a.dtype),
    "greater": _comparison("Greater"),
    "greater_equal": _comparison("GreaterOrEqual"),
    "lesser": _comparison("Less"),
    "lesser_equal": _comparison("LessOrEqual"),
    "logical_and": _logical("And"),
    "logical_or": _logical("Or"),
    "logical_xor": _logical("Xor"),
}
_ARITHMETIC = {"plus": "add", "minus": "sub", "mul": "mul", "div": "div"}  # Their other names.


def _register_unary(name: str, function: _Unary) -> None:
    @operator(name)
    def unary(_: Call, data: Tensor) -> Tensor:
        return function(data)


def _register_binary(name: str, function: _Binary) -> None:
    old_name = name.title().replace("_", "")  # As in `_PlusScalar`, until 0.8.
    short = _ARITHMETIC.get(name, name)

    @operator(f"broadcast_{name}", f"broadcast_{short}")
    def broadcasting(_: Call, a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)

    @operator(
        f"_{name}", f"_{short}", f"_{old_name}", *[f"elemwise_{short}"] * (name in _ARITHMETIC)
    )
    def of_equal_shapes(_: Call, a: Tensor, b: Tensor) -> Tensor:
        expect_shape(b, "second input", *a.shape)
        return function(a, b)

    @operator(f"_{name}_scalar", f"_{old_name}Scalar")
    def with_scalar(call: Call, data: Tensor) -> Tensor:
        return function(data, data.beside(call.number("scalar", 1.0)))

    if name in ("minus", "div", "mod", "power"):

        @operator(f"_r{name}_scalar", f"_R{old_name}Scalar")
        def with_scalar_first(call: Call, data: Tensor) -> Tensor:
            return function(data.beside(call.number("scalar", 1.0)), data)


for _name, _unary in _UNARY.items():
    _register_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    _register_binary(_name, _binary)


@operator("add_n", "ElementWiseSum")
def add_n(_: Call, first: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        expect_shape(other, "other inputs", *first.shape)
    return functools.reduce(Tensor.__add__, others, first)


@operator("clip")
def clip(call: Call, data: Tensor) -> Tensor:
    bounds = [call.number("a_min"), call.number("a_max")]
    if data.dtype.kind != "f":
        limits = np.iinfo(data.dtype)
        bounds = [min(max(bound, limits.min), limits.max) for bound in bounds]
    return data.apply("Clip", *bounds)


@operator("smooth_l1")
def smooth_l1(call: Call, data: Tensor) -> Tensor:
    steepness, size = call.number("scalar", 1.0) ** 2, data.apply("Abs")
    return (size > 1 / steepness).where(size - 0.5 / steepness, data * data * (steepness / 2))


@operator("where")
def where(_: Call, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    expect_shape(otherwise, "last input", *chosen.shape)
    if condition.rank == chosen.rank:
        expect_shape(condition, "condition", *chosen.shape)
    else:  # It chooses whole rows.
        expect_shape(condition, "condition", chosen.shape[0])
        condition = condition.along(0, chosen.rank)
    return condition.cast(bool).where(chosen, otherwise)


@operator("Cast", "cast", "amp_cast")
def cast(call: Call, data: Tensor) -> Tensor:
    return data.cast(call.dtype())


@operator("amp_multicast", name_output=numbered)
def cast_to_common_type(call: Call, *inputs: Tensor) -> list[Tensor]:
    choose = min if call.flag("cast_narrow") else max
    return [tensor.cast(choose(other.dtype for other in inputs)) for tensor in inputs]
