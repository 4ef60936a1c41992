"""Brings the rows and the columns of weights to one size, without rounding them."""

import numpy as np

from tunery.arrays import Array

# Zeros say that some outputs ignore some inputs, however large. The sums would not.
_MOST_ZEROS = 0.01
_LEAST_RATIO = 2.0**-22  # Four times a float's last place.
_MOST_EXPONENT = 40  # Of a size, so that no scaling leaves the normal numbers.


def balanced(weights: Array) -> tuple[Array, Array, Array] | None:
    """The weights, and the sizes that its rows and columns had. None if they are unsuitable."""
    sizes = np.abs(weights)
    if not sizes.max() < 2.0**_MOST_EXPONENT or np.mean(weights == 0) > _MOST_ZEROS:
        return None
    # By means: a transformer's few huge weights would make all others of their row too small.
    by_row = _power_of_two(_over(sizes, sizes.mean(0)).mean(1, keepdims=True))
    by_column = _power_of_two(_over(sizes, by_row).mean(0))
    if max(np.abs(np.frexp(each)[1]).max() for each in (by_row, by_column)) > _MOST_EXPONENT:
        return None
    return _over(_over(weights, by_row), by_column), by_row, by_column


def difference(weights: Array, others: Array) -> Array:
    """Adding `others` again gives the sign of each of the `weights`, however small it is."""
    least = _LEAST_RATIO * np.abs(others)
    return np.asarray(np.sign(weights) * np.maximum(np.abs(weights), least) - others)


def _power_of_two(sizes: Array) -> Array:
    """The next above each. That of 0 is 0."""
    return np.asarray(np.ldexp(np.sign(sizes), np.frexp(sizes)[1]))


def _over(values: Array, sizes: Array) -> Array:
    return np.asarray(values / np.where(sizes, sizes, 1))
