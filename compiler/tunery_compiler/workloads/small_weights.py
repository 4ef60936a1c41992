"""Which weights are safe for kernels that have fewer than 32 bits for some sums."""

import numpy as np

from tunery.arrays import Array

MOST_IN_A_PAIR = 128  # Times 255, it still fits.
DEEPEST_IN_INT32 = 2**31 // 255**2  # The most products of any bytes that a sum can take.
STEPS_FOR_EACH_EXTRA = 6  # With many more extra steps, an exact instruction would be as fast.
PAIRED_DEPTH = 4  # A step has two pairs for each column.
_SUM_BITS = 26


def are_small(weights: Array) -> bool:
    """Whatever the bytes, and whichever two neighbours along the depth a kernel pairs."""
    matrix = weights.reshape(-1, weights.shape[-1]).astype(np.int16)
    sides = np.maximum(matrix, 0), np.maximum(-matrix, 0)
    return all((side[1:] + side[:-1]).max(initial=0) <= MOST_IN_A_PAIR for side in sides)


def large_weights(matrix: Array) -> Array:
    """The second of each pair of rows, wherever the two could saturate. Zeros elsewhere."""
    totals, large = matrix[::2].astype(np.int16) + matrix[1::2], np.zeros_like(matrix)
    large[1::2] = matrix[1::2] * (np.abs(totals) > MOST_IN_A_PAIR)
    return large


def by_step(matrix: Array, lanes: int) -> Array:
    """For each vector of columns, the weights of each of its steps."""
    wide = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % lanes)])
    steps = wide.reshape(len(matrix) // PAIRED_DEPTH, PAIRED_DEPTH, -1, lanes)
    return steps.transpose(2, 0, 3, 1).reshape(-1, len(steps), lanes * PAIRED_DEPTH)


def are_few_large(weights: Array, lanes: int) -> bool:
    if weights.shape[-2] % PAIRED_DEPTH:
        return False
    is_large = by_step(large_weights(weights.reshape(-1, weights.shape[-1])), lanes).any(-1)
    return bool(is_large.sum() <= is_large.size // STEPS_FOR_EACH_EXTRA)


def have_small_sums(weights: Array) -> bool:
    """The differences of bytes from their zero point span 255, and include 0."""
    matrix = weights.reshape(-1, weights.shape[-1])
    sides = np.maximum(matrix, 0), np.minimum(matrix, 0)
    largest = max(np.abs(side.sum(0, np.int64)).max() for side in sides)
    return bool(255 * largest < 2 ** (_SUM_BITS - 1))
