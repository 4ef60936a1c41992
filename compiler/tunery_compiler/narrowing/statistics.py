"""What calibration remembers of a layer's input. Its size does not depend on how much it saw."""

from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array


@dataclass(frozen=True)
class Statistics:
    """The arrays have a value for each channel."""

    least: Array
    greatest: Array
    sums: Array
    squares: Array
    rows: int
    calls: int = 1

    @classmethod
    def of(cls, values: Array, axis: int) -> "Statistics":
        rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
        with np.errstate(all="ignore"):
            sums, squares = rows.sum(0), np.einsum("ij,ij->j", rows, rows)
        ends = rows.min(0, initial=0), rows.max(0, initial=0)
        return cls(*ends, sums.astype(np.float64), squares.astype(np.float64), len(rows))

    def __add__(self, other: "Statistics") -> "Statistics":
        with np.errstate(all="ignore"):
            return Statistics(
                np.minimum(self.least, other.least),
                np.maximum(self.greatest, other.greatest),
                self.sums + other.sums,
                self.squares + other.squares,
                self.rows + other.rows,
                self.calls + other.calls,
            )

    @property
    def mean(self) -> Array:
        return self.sums / self.rows

    @property
    def peaks(self) -> Array:
        peaks: Array = np.maximum(self.greatest, -self.least)
        return peaks

    @property
    def is_usable(self) -> bool:
        return bool(self.peaks.any() and np.isfinite(self.squares).all())
