"""float32 functions as plain arithmetic, which vectorises. TVM calls libm once per element.

Each is within 1e-6 of the true value, relatively, and keeps NaN and the infinities.
"""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from tunery_compiler.tir.program import Expr, cast, lanes_of, reinterpreted, splat

_LOG_OF_SMALLEST_NORMAL = -87.3
_LOG_OF_LARGEST_POWER = 127 * math.log(2)
_LOG_OF_OVERFLOW = 89.0
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding these rounds to a whole number, and leaves it in the low bits: as it is, or as an exponent.
_EVEN_ROUNDER = 1.5 * 2**23
_ROUNDER = _EVEN_ROUNDER + 127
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
_SMALLEST_NORMAL = 2.0**-126
_BITS_OF_ROOT_OF_HALF = 0x3F3504F3
_PI_HIGH = round(math.pi * 2**24) / 2**24  # As for ln 2, but in float64.
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
LARGEST_ANGLE = 1e7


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

    def round(self, value: Expr) -> Expr:
        """To the nearest, and halves to the even. Up to 2**22."""
        return self._hold(self._let(value + _EVEN_ROUNDER) - _EVEN_ROUNDER)

    def quantise(self, value: Expr, zero: Expr) -> Expr:
        """The low byte of a rounded value plus its zero point."""
        bits = (reinterpreted("int32", each + _EVEN_ROUNDER) for each in (value, zero))
        return operator.add(*(cast("uint8", each) for each in bits))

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

    def log(self, value: Expr) -> Expr:
        """The exponent times ln 2, plus a series for a mantissa near 1."""
        let, x = self._let, self._let(value)
        is_tiny = x < _SMALLEST_NORMAL
        bits = let(reinterpreted("int32", self.where(is_tiny, x * 2.0**23, x)))
        twos = let((bits - _BITS_OF_ROOT_OF_HALF) >> 23)
        mantissa = let(reinterpreted("float32", bits - twos * 2**23))
        ratio = let((mantissa - 1.0) / (mantissa + 1.0))
        series = self._polynomial(let(ratio * ratio), [2 / n for n in (1, 3, 5, 7, 9)])
        exponent = let(cast("float32", twos) + self.where(is_tiny, -23.0, 0.0))
        finite = self.where(x < math.inf, exponent * math.log(2) + let(ratio * series), x)
        outside = self.where(tirx.EQ(x, _like(x, 0.0)), -math.inf, math.nan)
        return self._hold(self.where(x > 0.0, finite, outside))

    def sin(self, value: Expr, turned: float = 0.0) -> Expr:
        """Up to `LARGEST_ANGLE`. It is first `turned` by so many times pi."""
        let = self._let
        x = let(cast("float64", value))
        halves = let(tirx.nearbyint(x * _wide(x, 1 / math.pi) + _wide(x, turned)))
        taken = let(halves - _wide(x, turned))
        rest = let(taken * _wide(x, -_PI_LOW) + let(taken * _wide(x, -_PI_HIGH) + x))
        turns = let(cast("float32", halves) * 0.5)
        angle = let(
            cast("float32", rest) * let(tirx.abs(turns - tirx.nearbyint(turns)) * -4.0 + 1.0)
        )
        series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
        return self._hold(angle * self._polynomial(let(angle * angle), series))

    def cos(self, value: Expr) -> Expr:
        return self.sin(value, 0.5)

    def _exp(self, x: Expr, near: Expr) -> Expr:
        """A power of two close to exp(near), times a series for the rest."""
        let = self._let
        rounded = let(near * math.log2(math.e) + _ROUNDER)
        twos = let(rounded - _ROUNDER)
        rest = let(twos * -_LN2_LOW + let(twos * -_LN2_HIGH + x))
        bits = reinterpreted("uint32", rounded) * 2**23
        result = self._polynomial(rest, _EXP_SERIES) * reinterpreted("float32", bits)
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


def _wide(model: Expr, number: float) -> Expr:
    return splat(number, lanes_of(model), "float64")
