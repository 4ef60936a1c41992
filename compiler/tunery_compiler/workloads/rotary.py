"""Rotary embedding."""

from typing import ClassVar, Literal

import numpy as np

from tunery.arrays import Array
from tunery_compiler.workloads.attention import View
from tunery_compiler.workloads.signature import Shape
from tunery_compiler.workloads.workload import Workload


class Rotary(Workload, frozen=True):
    """x * cosines + (minus its second half, and then its first) * sines, along the last axis.

    `inputs` are those three, each with its rows in one piece.
    """

    operator: Literal["rotary"] = "rotary"
    takes_epilogue: ClassVar[bool] = False
    batch: Shape
    depth: int
    inputs: tuple[View, View, View]

    @property
    def input_shapes(self) -> list[Shape]:
        return [(view.size,) for view in self.inputs]

    @property
    def output_shape(self) -> Shape:
        return (*self.batch, self.depth)

    @property
    def has_work(self) -> bool:
        return super().has_work and all(view.holds(self.output_shape) for view in self.inputs)

    def compute(self, *arrays: Array) -> Array:
        pairs = zip(arrays, self.inputs, strict=True)
        data, cosines, sines = (array[view.positions(self.output_shape)] for array, view in pairs)
        first, second = np.split(data, 2, axis=-1)
        return data * cosines + np.concatenate([-second, first], axis=-1) * sines
