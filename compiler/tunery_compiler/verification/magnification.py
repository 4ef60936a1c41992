"""The rule for an output that magnifies rounding, as an oscillator does with its phase.

Where such an output is off is a matter of chance. So its errors are ranked, and are compared with
the moves of the same rank that the reference makes when its own rounding is a little different.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array

_RANKS = (0.5, 0.75, 0.9, 0.99, 1.0)
_SPREADS = np.array([2, 3, 3, 3, 4])  # The higher the rank, the more it varies between runs.
_MEDIAN_CAP = 0.5  # Of the median magnitude. An output of zeros is off by 1.
# No rank may be off by more than so many times the median's share or, failing that, by this share
# of the largest value. So a tie that tips a few values earns little.
_TAIL_CAP, _LEAST_CAP = 10, 1e-2


@dataclass(frozen=True)
class Magnification:
    output: str
    median_spread: float  # Over the median magnitude.
    largest_spread: float  # Over the largest magnitude, as the error is.
    largest_error: float
    allowance_used: float  # By the rank that comes nearest to its limit, which is 1.
    is_beyond_cap: bool  # It is as near as the reference is to itself, but that shows nothing.


def judge_magnified(
    output: str, errors: Array, tolerances: Array, moves: Sequence[Array], magnitudes: Array
) -> Magnification:
    """All are flat. There are `moves` for each noisy run."""
    excess = np.quantile(np.maximum(errors - tolerances, 0), _RANKS)
    size = np.quantile(magnitudes, _RANKS)
    spread = np.max([np.quantile(each, _RANKS) for each in moves], axis=0)
    median = float(size[0]) or np.inf
    error, share = float(np.median(errors)) / median, float(spread[0]) / median
    allowed = np.minimum(
        _SPREADS * spread, np.maximum(_TAIL_CAP * share * size, _LEAST_CAP * size[-1])
    )
    with np.errstate(divide="ignore"):
        used = float(np.divide(excess, allowed, out=np.zeros_like(excess), where=excess > 0).max())
    largest = float(spread[-1] / size[-1]), float(errors.max() / size[-1])
    is_beyond_cap = used <= 1 and max(error, share) > _MEDIAN_CAP
    return Magnification(output, share, *largest, used, is_beyond_cap)
