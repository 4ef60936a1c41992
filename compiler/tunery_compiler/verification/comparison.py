"""The rule by which outputs match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tunery.arrays import Array
from tunery.errors import quoted

_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 1e-2
_SPREADS = 2  # A spread is the largest of a few draws, which one more draw can pass.


@dataclass(frozen=True)
class Comparison:
    max_error: float | None  # None where a mismatch has no size.
    mismatch: str | None = None
    spread: float = 0.0  # As a share, like the error.


@dataclass(frozen=True)
class Rounding:
    """How a model's own rounding bears on its outputs."""

    through_halves: frozenset[str] = frozenset()
    spreads: Mapping[str, float] = field(default_factory=dict)  # Of the reference's own answers.


def compare(
    actual: Mapping[str, Array], expected: Mapping[str, Array], rounding: Rounding | None = None
) -> Comparison:
    if actual.keys() != expected.keys():
        return Comparison(None, f"the outputs are {quoted(actual)}, not {quoted(expected)}")
    return combined(
        [_compare_one(n, actual[n], expected[n], rounding or Rounding()) for n in expected]
    )


def combined(results: Sequence[Comparison]) -> Comparison:
    errors = [result.max_error for result in results if result.max_error is not None]
    return Comparison(
        max(errors, default=0.0) if len(errors) == len(results) else None,
        "; ".join(result.mismatch for result in results if result.mismatch) or None,
        max((result.spread for result in results), default=0.0),
    )


def _compare_one(output: str, actual: Array, expected: Array, rounding: Rounding) -> Comparison:
    name, spread = f"output {output!r}", rounding.spreads.get(output, 0)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(None, f"{name} is {found}, not {wanted}")
    if expected.dtype.kind != "f" and not spread:
        if count := np.count_nonzero(actual != expected):
            return Comparison(None, f"{name} differs in {count} of {expected.size} elements")
        return Comparison(0.0)

    finite = np.isfinite(expected)
    if (np.isfinite(actual) != finite).any() or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return Comparison(None, f"{name} has NaN or infinity in other places than expected")
    wanted_values = expected[finite].astype(np.float64)
    difference = float(np.abs(actual[finite] - wanted_values).max(initial=0))
    if difference == 0:
        return Comparison(0.0)
    if not (magnitude := float(np.abs(wanted_values).max())):
        return Comparison(None, f"{name} should be all zeros, but reaches {difference:.3g}")
    error = difference / magnitude
    is_half = expected.dtype == np.float16 or output in rounding.through_halves
    tolerance = _FLOAT16_TOLERANCE if is_half else _TOLERANCE
    tolerance = tolerance * (expected.dtype.kind == "f") + _SPREADS * spread / magnitude
    problem = (
        f"{name} is off by {error:.3g} of its largest magnitude, where {tolerance:.3g} is allowed"
    )
    return Comparison(error, problem if error > tolerance else None, spread / magnitude)
