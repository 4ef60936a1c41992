"""The element-wise work that a kernel does on each result before storing it."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import scipy
from pydantic import BaseModel
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.tir.program import Expr, Program, lanes_of, splat
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads.dtypes import BYTE
from tunery_compiler.workloads.signature import Shape, TensorType

RESULT = "result"

_NUMPY_MATH = SimpleNamespace(
    maximum=np.maximum,
    minimum=np.minimum,
    where=np.where,
    round=np.rint,
    quantise=lambda x, zero: np.rint(x) + zero,
    sigmoid=lambda x: scipy.special.expit(x),
    tanh=np.tanh,
    erf=lambda x: scipy.special.erf(x),  # Imported on first use, which only a trial makes.
)
_SCALARS = VectorMath(let=lambda value: value)
# A schedule vectorises these later, and only then can they be spelled out.
_SCHEDULABLE_MATH = SimpleNamespace(
    # A GPU's own max and min pass over NaN.
    maximum=lambda x, bound: _SCALARS.where(x < bound, bound, x),
    minimum=lambda x, bound: _SCALARS.where(x > bound, bound, x),
    where=_SCALARS.where,
    sigmoid=tirx.sigmoid,
    tanh=tirx.tanh,
    erf=tirx.erf,
)


def _times_zero(x: Any) -> Any:
    """TVM would fold the product to zero, also for NaN and the infinities."""
    return (x * -1.0 + x) * x


def _hard_sigmoid(maths: Any, x: Any, slope: Any, offset: Any) -> Any:
    return maths.minimum(maths.maximum(x * slope + offset, 0.0), 1.0)


def _saturated(maths: Any, x: Any, low: Any, high: Any) -> Any:
    """A NaN becomes `low`."""
    return maths.minimum(maths.where(x > low, x, low), high)


def _tanh_gelu(maths: Any, x: Any) -> Any:
    return x * 0.5 * (maths.tanh((x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)) + 1.0)


# Each takes a library of functions, for vectors or for NumPy, and then its arguments.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda _, x, y: x + y,
    "subtract": lambda _, x, y: x - y,
    "multiply": lambda _, x, y: x * y,
    "divide": lambda _, x, y: x / y,
    "square": lambda _, x: x * x,
    "cube": lambda _, x: x * x * x,
    "at_least": lambda maths, x, low: maths.maximum(x, low),
    "clip": lambda maths, x, low, high: maths.minimum(maths.maximum(x, low), high),
    "leaky_relu": lambda maths, x, slope: maths.where(x < 0.0, x * slope, x),
    "sigmoid": lambda maths, x: maths.sigmoid(x),
    "tanh": lambda maths, x: maths.tanh(x),
    "erf": lambda maths, x: maths.erf(x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda maths, x: x * _hard_sigmoid(maths, x, 1 / 6, 0.5),
    "gelu": lambda maths, x: x * 0.5 * (maths.erf(x * math.sqrt(0.5)) + 1.0),
    "tanh_gelu": _tanh_gelu,
    "round": lambda maths, x, low, high: maths.round(_saturated(maths, x, low, high)),
    # Only as the last step, since it gives bytes.
    "quantise": lambda maths, x, low, high, zero: maths.quantise(
        _saturated(maths, x, low, high), zero
    ),
}
ROUNDINGS = ("round", "quantise")

# An operand has one value in all, like a scale, one per output channel, like a bias, or one per
# element, like a residual. Those of a quantised residual are "bytes", in uint8.
OperandKind = Literal["scalar", "channel", "element", "bytes"]
RESIDUALS = ("element", "bytes")


def operand_name(position: int) -> str:
    return f"operand{position}"


def step_name(position: int) -> str:
    return f"step{position}"


class Step(BaseModel, frozen=True):
    """An argument is a number, or names the kernel's result, an operand or an earlier step."""

    operation: str
    arguments: tuple[str | float, ...]


class Epilogue(BaseModel, frozen=True):
    operands: tuple[OperandKind, ...] = ()
    steps: tuple[Step, ...] = ()

    @property
    def is_quantised(self) -> bool:
        is_rounded = any(step.operation in ROUNDINGS for step in self.steps)
        return is_rounded or not {"scalar", "bytes"}.isdisjoint(self.operands)

    def operand_shapes(self, output: Shape) -> list[Shape]:
        smaller: dict[str, Shape] = {"scalar": (1,), "channel": output[-1:]}
        return [smaller.get(kind, output) for kind in self.operands]

    def operand_types(self, output: Shape, dtype: str) -> tuple[TensorType, ...]:
        pairs = zip(self.operands, self.operand_shapes(output), strict=True)
        return tuple(TensorType(shape, BYTE if kind == "bytes" else dtype) for kind, shape in pairs)

    def on_arrays(self, result: Array, operands: Sequence[Array]) -> Array:
        return self._evaluate(_NUMPY_MATH, result, operands, number=float, keep=lambda x: x)

    def on_vectors(self, program: Program, result: Expr, operands: Sequence[Expr]) -> Expr:
        maths, lanes = VectorMath(program.let, program.hold), lanes_of(result)
        return self._evaluate(maths, result, operands, lambda x: splat(x, lanes), program.let)

    def on_scalars(self, result: Expr, operands: Sequence[Expr]) -> Expr:
        maths = _SCHEDULABLE_MATH
        return self._evaluate(maths, result, operands, lambda x: splat(x, 1), keep=lambda x: x)

    def _evaluate(
        self,
        maths: object,
        result: Any,
        operands: Sequence[Any],
        number: Callable[[float], Any],
        keep: Callable[[Any], Any],
    ) -> Any:
        values = {RESULT: result} | {operand_name(n): value for n, value in enumerate(operands)}
        for position, step in enumerate(self.steps):
            arguments = [values[a] if isinstance(a, str) else number(a) for a in step.arguments]
            if step.operation == "multiply" and step.arguments[1] == 0:
                result = keep(_times_zero(arguments[0]))
            else:
                result = keep(OPERATIONS[step.operation](maths, *arguments))
            values[step_name(position)] = result
        return result
