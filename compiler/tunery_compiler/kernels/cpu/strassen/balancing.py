"""Brings the rows and the columns of weights to one size, without rounding them."""

import numpy as np

from tunery.arrays import Array

# Zeros say that some outputs ignore some inputs, however large. The sums would not.
_MOST_ZEROS = 0.01
_LEAST_WEIGHT = 2.0**-22  # Of a column's largest. A smaller one would lose its sign in a sum.
_MOST_EXPONENT = 60  # Of a scale, so that the product of two is a normal number.


def _sizes(weights: Array, axis: int) -> Array:
    """The next power of two above the largest weight. It is 0 if all are."""
    largest = np.abs(weights).max(axis, keepdims=True)
    return np.ldexp(np.sign(largest), np.frexp(largest)[1])


def balanced(weights: Array) -> tuple[Array, Array, Array] | None:
    """The weights, and the sizes that its rows and columns had. None if they are unsuitable."""
    if not np.isfinite(weights).all() or np.mean(weights == 0) > _MOST_ZEROS:
        return None
    by_row = _sizes(weights, 1)
    by_column = _sizes(weights := weights / np.where(by_row, by_row, 1), 0)
    weights = weights / np.where(by_column, by_column, 1)
    if max(np.abs(np.frexp(each)[1]).max() for each in (by_row, by_column)) > _MOST_EXPONENT:
        return None
    return np.sign(weights) * np.maximum(np.abs(weights), _LEAST_WEIGHT), by_row, by_column
