"""How a product rounds its float32 input, so as to multiply it in a narrower type."""

from typing import Literal

import ml_dtypes
import numpy as np

from tunery.arrays import Array

# With "rows", each row is first multiplied by a balance, and then rounded to multiples of a step
# of its own. Zero must be a level: the many values near it would all be moved the same way.
# With "blocks", each block of a row has a step, which makes its largest magnitude a whole byte.
InputRounding = Literal["bfloat16", "rows", "blocks"]

ROW_STEPS = 254  # In a row's range. Rounding both of its ends outwards can add one.
LEAST_STEP = 1e-30
BLOCK_STEPS = 127  # On each side of zero.


def in_bfloat16(values: Array) -> Array:
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def row_steps(rows: Array) -> Array:
    low, high = (end(rows, axis=1, keepdims=True, initial=0) for end in (np.min, np.max))
    return np.maximum((high - low) / ROW_STEPS, LEAST_STEP)


def on_row_levels(rows: Array) -> Array:
    return np.rint(rows / (step := row_steps(rows))) * step


def block_steps(rows: Array, size: int) -> Array:
    """For each element."""
    peaks = np.maximum.reduceat(np.abs(rows), range(0, rows.shape[1], size), axis=1)
    return np.maximum(peaks / BLOCK_STEPS, LEAST_STEP).repeat(size, axis=1)[:, : rows.shape[1]]


def on_block_levels(rows: Array, size: int) -> Array:
    return np.rint(rows / (step := block_steps(rows, size))) * step
