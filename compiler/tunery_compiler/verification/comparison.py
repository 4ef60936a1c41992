"""The rule by which outputs match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tunery.arrays import Array
from tunery.errors import quoted
from tunery_compiler.verification.magnification import Magnification, judge_magnified
from tunery_compiler.verification.scales import like_scales, most_among_like, outliers

_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 1e-2
_SPREADS = 2  # A spread is the largest of a few draws, which one more draw can pass.
# However far a quantised reference moves: shares of the largest value, the norm, and the labels.
_QUANTISED_CAP, _QUANTISED_NORM_CAP, _LABELS_CAP = 0.25, 1 / 3, 0.25
_MOST_TOLD = 4  # Mismatches, of outputs or of sizes. A decoder has dozens of outputs.


@dataclass(frozen=True)
class Comparison:
    max_error: float | None  # None where a mismatch has no size.
    mismatch: str | None = None
    spread: float = 0.0  # As a share, like the error. Zero unless it was needed.
    allowance_used: float = 0.0  # By the value that comes nearest to its limit, which is 1.
    magnified: tuple[
        Magnification, ...
    ] = ()  # Outputs that match by that rule, or but for its cap.
    is_beyond_cap: bool = False  # That cap is the only reason for the mismatch.


@dataclass(frozen=True)
class Spread:
    """How far each value of the reference moves when it runs with a little noise."""

    moves: Array
    step: float | None = None  # For a quantised output: a bound on the distance of its levels.


@dataclass(frozen=True)
class Rounding:
    """How a model's own rounding bears on its outputs."""

    through_float16: frozenset[str] = frozenset()
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    # A quantised model's labels, as the reference gives them without noise and then with it.
    labels: Mapping[str, Sequence[Array]] = field(default_factory=dict)
    # Of floats, in each run with noise that is no larger than rounding.
    fine_moves: Mapping[str, Sequence[Array]] = field(default_factory=dict)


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
    failed = [result for result in results if result.mismatch]
    problems, more = [str(result.mismatch) for result in failed], len(failed) - _MOST_TOLD
    return Comparison(
        max(errors, default=0.0) if len(errors) == len(results) else None,
        "; ".join(problems[:_MOST_TOLD]) + f"; and {more} more" * (more > 0) or None,
        max((result.spread for result in results), default=0.0),
        max((result.allowance_used for result in results), default=0.0),
        tuple(each for result in results for each in result.magnified),
        bool(failed) and all(result.is_beyond_cap for result in failed),
    )


def _compare_one(output: str, actual: Array, expected: Array, rounding: Rounding) -> Comparison:
    name, spread = f"output {output!r}", rounding.spreads.get(output)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(None, f"{name} is {found}, not {wanted}")
    if np.array_equal(actual, expected):
        return Comparison(0.0)
    if expected.dtype.kind != "f":
        if spread:
            return _compare_amounts(name, actual, expected, 0, spread)
        return _compare_labels(name, actual, expected, rounding.labels.get(output, ()))

    finite = np.isfinite(expected)
    if (np.isfinite(actual) != finite).any() or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return Comparison(None, f"{name} has NaN or infinity in other places than expected")
    is_half = expected.dtype == np.float16 or output in rounding.through_float16
    tolerance = _FLOAT16_TOLERANCE if is_half else _TOLERANCE
    if not finite.all():
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    result = _compare_amounts(name, actual, expected, tolerance, spread)
    if result.mismatch and result.max_error and (moves := rounding.fine_moves.get(output)):
        return _compare_magnified(output, actual, expected, tolerance, moves, result)
    return result


@np.errstate(over="ignore", under="ignore")
def _compare_magnified(
    output: str,
    actual: Array,
    expected: Array,
    tolerance: float,
    moves: Sequence[Array],
    failure: Comparison,
) -> Comparison:
    actual, expected = (np.atleast_1d(each).astype(np.float64) for each in (actual, expected))
    errors, magnitudes = np.abs(actual - expected), np.abs(expected)
    is_outlier = outliers(magnitudes)
    ordinary = np.where(is_outlier, 0, magnitudes)
    counts, largest = ((expected != 0) | (actual != 0)) & ~is_outlier, float(ordinary.max())
    if not largest or (errors > tolerance * magnitudes)[is_outlier].any():
        return failure
    allowed = tolerance * largest * like_scales(ordinary / largest, counts)
    runs = [np.atleast_1d(each)[counts] for each in moves]
    found = judge_magnified(output, errors[counts], allowed[counts], runs, magnitudes[counts])
    spread = found.largest_spread
    if found.allowance_used <= 1 and not found.is_beyond_cap:
        return Comparison(failure.max_error, None, spread, found.allowance_used, (found,))
    if not found.is_beyond_cap:
        return failure
    problem = (
        f"output {output!r} magnifies rounding too much to be checked: rounding alone moves a "
        f"typical value of the reference by {found.median_spread:.0%}"
    )
    return Comparison(failure.max_error, problem, spread, found.allowance_used, (found,), True)


def _compare_labels(
    name: str, actual: Array, expected: Array, draws: Sequence[Array]
) -> Comparison:
    """Labels have no distance. As many may differ as noise changes, and mostly as it does."""
    differs = actual != expected
    count = int(np.count_nonzero(differs))
    if draws:
        moved = max(int(np.count_nonzero(draw != draws[0])) for draw in draws)
        was_drawn = np.any([draw == actual for draw in draws], axis=0)
        was_drawn &= np.any([draw == expected for draw in draws], axis=0)
        allowed = min(_SPREADS * moved, max(2, _LABELS_CAP * expected.size))  # Two trade places.
        if count <= allowed and np.count_nonzero(differs & ~was_drawn) <= moved // 2:
            return Comparison(count / expected.size, None, moved / expected.size, count / allowed)
    return Comparison(None, f"{name} differs in {count} of {expected.size} elements")


@np.errstate(over="ignore", under="ignore", divide="ignore")
def _compare_amounts(
    name: str, actual: Array, expected: Array, tolerance: float, spread: Spread | None
) -> Comparison:
    """Of finite values. Float32 is exact enough for this, and halves the memory."""
    actual, expected = np.atleast_1d(actual, expected)
    wide = np.result_type(expected, np.float32)
    errors, magnitudes = (
        np.abs(np.subtract(actual, expected, dtype=wide)),
        np.abs(expected, dtype=wide),
    )
    if not errors.any():
        return Comparison(0.0)
    is_outlier = outliers(magnitudes) if tolerance else np.zeros(expected.shape, bool)
    ordinary = np.where(is_outlier, 0, magnitudes) if is_outlier.any() else magnitudes
    largest = float(ordinary.max())
    if not largest and not spread and (most := errors.max(initial=0, where=~is_outlier)):
        beside = " beside its largest values" * bool(is_outlier.any())
        return Comparison(None, f"{name} should be all zeros{beside}, but reaches {most:.3g}")

    error = _most(errors, np.where(is_outlier, magnitudes, largest))
    is_nonzero = ((expected != 0) | (actual != 0)) & ~is_outlier
    scales = like_scales(ordinary / (largest or 1), is_nonzero)
    sizes = np.where(is_outlier, magnitudes, largest * scales)
    allowed = tolerance * sizes
    moved, problem = 0.0, None
    if spread and (errors > allowed).any():
        moves = np.where(is_outlier, 0, spread.moves).astype(wide)
        extra = _SPREADS * most_among_like(np.maximum(moves, spread.step or 0), scales)
        cap = tolerance * float(magnitudes.max())  # Float rounding earns no more than this.
        if spread.step is not None:
            # The zero point of integers is unknown, so their magnitude says nothing.
            signal = ordinary if tolerance else np.abs(expected - expected.mean())
            cap = max(cap, _QUANTISED_CAP * float(signal.max()), 0 if tolerance else 1)
            excess = np.maximum(errors - allowed, 0)
            problem = _off_as_a_whole(name, excess, moves, signal, spread.step)
        allowed = np.maximum(allowed, np.minimum(allowed + extra, cap))
        moved = float(moves.max()) / (largest or 1)
    if (used := _most(errors, allowed)) > 1:
        at = np.unravel_index(np.argmax(_shares(errors, allowed)), errors.shape)
        size = sizes[at] or 1
        problem = (
            f"{name} is off by {errors[at] / size:.3g} of the scale of like values, where "
            f"{allowed[at] / size:.3g} is allowed: at {list(map(int, at))} it is "
            f"{actual[at]:.6g}, not {expected[at]:.6g}"
        )
    return Comparison(error if np.isfinite(error) else None, problem, moved, used)


def _off_as_a_whole(
    name: str, excess: Array, moves: Array, magnitudes: Array, step: float
) -> str | None:
    """What one value may do by rounding, all of them together may not."""
    error, spread, norm = (_norm(each) for each in (excess, moves, magnitudes))
    if error <= (allowed := min(_SPREADS * spread, max(_QUANTISED_NORM_CAP * norm, step))):
        return None
    return f"{name} is off by {error:.3g} in the L2 norm, where {allowed:.3g} is allowed"


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def _shares(errors: Array, limits: Array) -> Array:
    shares: Array = np.divide(errors, limits, out=np.zeros_like(errors), where=errors > 0)
    return shares


def _most(errors: Array, limits: Array) -> float:
    return float(_shares(errors, limits).max())
