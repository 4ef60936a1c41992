"""Activation functions. Each takes a number, and then its operator's attributes."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from tunery_compiler.operators.registry import converts, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Value
from tunery_compiler.tensors.tensor import Tensor


def _leaky_relu(x: Value, alpha: Value = 0.01) -> Value:
    return s.where(x < 0, x * alpha, x)


def _elu(x: Value, alpha: float = 1.0) -> Value:
    # The C library's expm1 does not vectorise. Near 0, its series is as good in float32.
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    below = s.where(x > -0.1, series, s.exp(x) - 1) if x.dtype == "float32" else s.expm1(x)
    return s.where(x < 0, alpha * below, x)


def _mish(x: Value) -> Value:
    power = s.exp(s.minimum(20.0, x))
    return x * (power * (power + 2)) / (power * (power + 2) + 2)


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return s.clamp(alpha * x + beta, 0.0, 1.0)


def _softplus(x: Value) -> Value:
    power = s.exp(-s.absolute(x))
    if x.dtype != "float32":
        return s.maximum(0.0, x) + s.log1p(power)
    # Nor does its log1p. Near 0, a ratio of polynomials is as good.
    near = power * (power * 3 + 6) / (power * (power + 6) + 6)
    return s.maximum(0.0, x) + s.where(power < 0.1, near, s.log(1 + power))


def _shrink(x: Value, bias: float = 0.0, lambd: float = 0.5) -> Value:
    x = x if s.is_float(s.dtype_of(x)) else s.cast(x, "float64")
    return s.where(x < -lambd, x + bias, s.where(x > lambd, x - bias, 0))


def _celu(x: Value, alpha: float = 1.0) -> Value:
    return _elu(x / alpha) * alpha


def _selu(x: Value, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return gamma * _elu(x, alpha)


def _swish(x: Value, alpha: float = 1.0) -> Value:
    return x * s.sigmoid(alpha * x)


def _thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return s.where(x > alpha, x, 0)


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Celu": _celu,
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": _leaky_relu,
    "Mish": _mish,
    "Relu": lambda x: s.maximum(0, x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + s.absolute(x)),
    "Swish": _swish,
    "ThresholdedRelu": _thresholded_relu,
}


def activate(b: Builder, data: Tensor, **attributes: Any) -> Tensor:
    activation = ACTIVATIONS[b.node.operator]
    return b.map(lambda x: activation(x, **attributes), data)


for _name, _activation in ACTIVATIONS.items():
    converts(_name, also=inspect.signature(_activation).parameters)(activate)


@converts("PRelu")
def parametric_relu(b: Builder, data: Tensor, slope: Tensor) -> Tensor:
    return b.map(_leaky_relu, data, slope)


@converts("Gelu")
def gelu(b: Builder, data: Tensor, approximate: str = "none") -> Tensor:
    forms: dict[str, Callable[[Value], Value]] = {
        "none": lambda x: 0.5 * (s.erf(x * math.sqrt(0.5)) + 1),
        "tanh": lambda x: s.sigmoid((x * x * x * 0.044715 + x) * math.sqrt(8 / math.pi)),
    }
    step = option(b, approximate, forms)
    return b.map(lambda x: x * step(x), data)
