"""Which weights are safe for instructions that add two products in 16 bits."""

import numpy as np

from tunery.arrays import Array

MOST_IN_A_PAIR = 128  # Times 255, it still fits.


def are_small(weights: Array) -> bool:
    """Whatever the bytes, and whichever two neighbours along the depth a kernel pairs."""
    matrix = weights.reshape(-1, weights.shape[-1]).astype(np.int16)
    sides = np.maximum(matrix, 0), np.maximum(-matrix, 0)
    return all((side[1:] + side[:-1]).max(initial=0) <= MOST_IN_A_PAIR for side in sides)
