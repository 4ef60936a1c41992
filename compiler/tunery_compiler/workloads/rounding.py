"""How a product rounds its float32 input, so as to multiply it in a narrower type."""

from typing import Literal

import ml_dtypes
import numpy as np

from tunery.arrays import Array

# With "rows", each row is first multiplied by a balance, and then takes 256 even levels from its
# least value to its greatest.
InputRounding = Literal["bfloat16", "rows"]

STEPS, LEAST_STEP = 255, 1e-30


def in_bfloat16(values: Array) -> Array:
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def row_steps(rows: Array) -> Array:
    return np.maximum(np.ptp(rows, axis=1, keepdims=True) / STEPS, LEAST_STEP)


def on_row_levels(rows: Array) -> Array:
    low, step = rows.min(axis=1, keepdims=True), row_steps(rows)
    return np.rint((rows - low) / step) * step + low
