"""float32 functions as plain arithmetic, which vectorises. TVM calls libm once per element.

Each is within 1e-6 of the true value, relatively, and keeps NaN and the infinities.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tunery_compiler.tir.program import Expr, lanes_of, splat

_LOG_OF_SMALLEST_NORMAL = -87.3
_LOG_OF_LARGEST_POWER = 127 * math.log(2)
_LOG_OF_OVERFLOW = 89.0
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, and leaves it in the low bits as a float32 exponent.
_ROUNDER = 1.5 * 2**23 + 127
# Minimax fits of the relative error: exp within half of ln 2, and x P(x * x) / Q(x * x) up to the
# bound at which the function is 1 within float32's precision.
_EXP_SERIES = [1, 1.00000003, 0.499999942, 0.166664303, 0.0416680074, 0.00837423615, 0.00138435601]
_TANH = (
    8.0,
    [0.999999881, 0.129256636, 0.00295102503, 1.14284348e-05],
    [1, 0.462588787, 0.0238155592, 0.000238669323, 2.45921399e-07],
)
_ERF = (
    3.7,
    [1.12837899, 0.271590889, 0.0611833669, 0.00668654405, 0.000248199241],
    [1, 0.574019909, 0.145585895, 0.020814715, 0.00168676837, 1.51732947e-05],
)


class VectorMath:
    """`let` names a value in a statement of its own, so that it is computed once.

    Let expressions will not do: TVM visits them twice inside a fused multiply-add, and fails.
    `hold` names each function's result instead, where the functions may follow each other.
    """

    def __init__(
        self, let: Callable[[Expr], Expr], hold: Callable[[Expr], Expr] | None = None
    ) -> None:
        self._let, self._hold = let, hold or let

    def where(self, condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
        return tirx.Select(condition, _like(condition, chosen), _like(condition, otherwise))

    def maximum(self, x: Expr, bound: Expr | float) -> Expr:
        return tirx.Max(_like(x, bound), x)  # TVM's Max gives its second operand if that is NaN.

    def minimum(self, x: Expr, bound: Expr | float) -> Expr:
        return tirx.Min(_like(x, bound), x)

    def exp(self, value: Expr) -> Expr:
        """Results too small to be normal numbers are 0."""
        x = self._let(value)
        bounded = self._let(self.minimum(x, _LOG_OF_OVERFLOW))
        # 2**128 is no float32, so the largest inputs leave more to the series.
        return self._exp(bounded, self.minimum(bounded, _LOG_OF_LARGEST_POWER))

    def exp_below_zero(self, value: Expr) -> Expr:
        """The same, for arguments of at most zero."""
        x = self._let(value)
        return self._exp(x, x)

    def sigmoid(self, value: Expr) -> Expr:
        return _like(value, 1) / (self.exp(value * -1.0) + 1.0)

    def tanh(self, value: Expr) -> Expr:
        return self._saturating(value, *_TANH)

    def erf(self, value: Expr) -> Expr:
        return self._saturating(value, *_ERF)

    def _exp(self, x: Expr, near: Expr) -> Expr:
        """A power of two close to exp(near), times a series for the rest."""
        let, lanes = self._let, f"x{lanes_of(x)}" if lanes_of(x) > 1 else ""
        rounded = let(near * math.log2(math.e) + _ROUNDER)
        twos = let(rounded - _ROUNDER)
        rest = let(twos * -_LN2_LOW + let(twos * -_LN2_HIGH + x))
        bits = tirx.reinterpret(f"uint32{lanes}", rounded) * 2**23
        result = self._polynomial(rest, _EXP_SERIES) * tirx.reinterpret(f"float32{lanes}", bits)
        return self._hold(self.where(x < _LOG_OF_SMALLEST_NORMAL, 0, result))

    def _saturating(
        self, value: Expr, bound: float, above: Sequence[float], below: Sequence[float]
    ) -> Expr:
        """An odd function that tends to 1, and is exactly that for large arguments."""
        x = self._let(value)
        square = self._let(self.minimum(x * x, bound * bound))
        # Past the bound this grows in a straight line, and is cut off.
        ratio = x * (self._polynomial(square, above) / self._polynomial(square, below))
        return self._hold(self.minimum(self.maximum(ratio, -1.0), 1.0))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        result = _like(x, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self._let(result * x + _like(x, coefficient))
        return result


def _like(model: Expr, value: Expr | float) -> Expr:
    return splat(value, lanes_of(model)) if isinstance(value, int | float) else value
