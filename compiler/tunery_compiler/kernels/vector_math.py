"""float32 functions as plain arithmetic, which vectorises. TVM calls libm once per element.

Each is within 1e-6 of the true value, relatively, and keeps NaN and the infinities.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tunery_compiler.kernels.program import Expr, lanes_of, splat

_LOG_OF_SMALLEST_NORMAL = -87.3
_LOG_OF_OVERFLOW = 89.0
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_SERIES = [1 / math.factorial(n) for n in range(8)]
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)
]
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE = 0.3275911
_ERFC_SERIES = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


class VectorMath:
    """`let` names a value in a statement of its own, so that it is computed once.

    Let expressions will not do: TVM visits them twice inside a fused multiply-add, and fails.
    """

    def __init__(self, let: Callable[[Expr], Expr]) -> None:
        self._let = let

    def where(self, condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
        return tirx.Select(condition, _like(condition, chosen), _like(condition, otherwise))

    def maximum(self, x: Expr, bound: Expr | float) -> Expr:
        return tirx.Max(_like(x, bound), x)  # TVM's Max gives its second operand if that is NaN.

    def minimum(self, x: Expr, bound: Expr | float) -> Expr:
        return tirx.Min(_like(x, bound), x)

    def exp(self, value: Expr) -> Expr:
        """Results too small to be normal numbers are 0."""
        let = self._let
        x = let(value)
        bounded = let(self.minimum(self.maximum(x, _LOG_OF_SMALLEST_NORMAL), _LOG_OF_OVERFLOW))
        # 2**128 is no float32, so the largest inputs leave more to the series. Min drops a NaN.
        twos = let(tirx.Min(tirx.nearbyint(bounded * math.log2(math.e)), _like(x, 127)))
        rest = let(let(twos * -_LN2_HIGH + bounded) + twos * -_LN2_LOW)
        lanes = f"x{lanes_of(x)}" if lanes_of(x) > 1 else ""
        power = tirx.reinterpret(f"float32{lanes}", (twos.astype(f"int32{lanes}") + 127) * 2**23)
        result = self._polynomial(rest, _EXP_SERIES) * power
        return let(self.where(x < _LOG_OF_SMALLEST_NORMAL, 0, result))

    def sigmoid(self, value: Expr) -> Expr:
        return _like(value, 1) / (self.exp(value * -1.0) + 1.0)

    def tanh(self, value: Expr) -> Expr:
        x = self._let(value)
        near_zero = x * self._polynomial(self._let(x * x), _TANH_SERIES)
        elsewhere = _like(x, 1) - _like(x, 2) / (self.exp(x * 2.0) + 1.0)
        return self._let(self.where(tirx.abs(x) < 0.3, near_zero, elsewhere))

    def erf(self, value: Expr) -> Expr:
        let = self._let
        x = let(value)
        size, square = let(tirx.abs(x)), let(x * x)
        near_zero = x * self._polynomial(square, _ERF_SERIES)
        t = let(_like(x, 1) / (size * _ERFC_SCALE + 1.0))
        magnitude = let(_like(x, 1) - self._polynomial(t, _ERFC_SERIES) * self.exp(square * -1.0))
        elsewhere = self.where(x < 0.0, magnitude * -1.0, magnitude)
        return let(self.where(size < 0.7, near_zero, elsewhere))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        result = _like(x, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self._let(result * x + _like(x, coefficient))
        return result


def _like(model: Expr, value: Expr | float) -> Expr:
    return splat(value, lanes_of(model)) if isinstance(value, int | float) else value
