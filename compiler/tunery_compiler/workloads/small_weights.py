"""Which weights are safe for kernels that have fewer than 32 bits for some sums."""

import numpy as np

from tunery.arrays import Array

MOST_IN_A_PAIR = 128  # Times 255, it still fits.
DEEPEST_IN_INT32 = 2**31 // 255**2  # The most products of any bytes that a sum can take.
_SUM_BITS = 26


def are_small(weights: Array) -> bool:
    """Whatever the bytes, and whichever two neighbours along the depth a kernel pairs."""
    matrix = weights.reshape(-1, weights.shape[-1]).astype(np.int16)
    sides = np.maximum(matrix, 0), np.maximum(-matrix, 0)
    return all((side[1:] + side[:-1]).max(initial=0) <= MOST_IN_A_PAIR for side in sides)


def have_small_sums(weights: Array) -> bool:
    """The differences of bytes from their zero point span 255, and include 0."""
    matrix = weights.reshape(-1, weights.shape[-1])
    sides = np.maximum(matrix, 0), np.minimum(matrix, 0)
    largest = max(np.abs(side.sum(0, np.int64)).max() for side in sides)
    return bool(255 * largest < 2 ** (_SUM_BITS - 1))
