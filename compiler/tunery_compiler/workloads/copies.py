"""Workloads that only move data."""

from typing import Literal

import numpy as np

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape
from tunery_compiler.workloads.workload import Workload


class Transpose(Workload, frozen=True):
    """Of a batch of matrices. `rows` and `columns` are those of the result."""

    operator: Literal["transpose"] = "transpose"
    batch: Dim
    rows: Dim
    columns: Dim

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.columns, self.rows)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.rows, self.columns)

    def compute(self, *arrays: Array) -> Array:
        return arrays[0].swapaxes(1, 2)


class Concatenate(Workload, frozen=True):
    operator: Literal["concatenate"] = "concatenate"
    rows: Dim
    widths: tuple[int, ...]

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.rows, width) for width in self.widths]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, sum(self.widths))

    def compute(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, axis=1)
