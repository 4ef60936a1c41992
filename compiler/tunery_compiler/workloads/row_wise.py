"""Workloads that reduce each row, and then scale it."""

from typing import Literal

import numpy as np
import scipy

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape
from tunery_compiler.workloads.workload import Workload


class RowWise(Workload, frozen=True):
    rows: Dim
    channels: Dim

    @property
    def input_shapes(self) -> list[Shape]:
        return [self.output_shape]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, self.channels)


class Softmax(RowWise, frozen=True):
    operator: Literal["softmax"] = "softmax"

    def compute(self, *arrays: Array) -> Array:
        return scipy.special.softmax(arrays[0], axis=1)


class Normalise(RowWise, frozen=True):
    """Divides each row by its root mean square. If it `centres` them first, this is LayerNorm."""

    operator: Literal["normalise"] = "normalise"
    centres: bool
    epsilon: float

    def compute(self, *arrays: Array) -> Array:
        rows = arrays[0] - arrays[0].mean(axis=1, keepdims=True) if self.centres else arrays[0]
        return rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self.epsilon)
