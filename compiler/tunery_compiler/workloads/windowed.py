"""Convolution and pooling."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import BaseModel

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape
from tunery_compiler.workloads.workload import Workload, dimensions


class Axis(BaseModel, frozen=True):
    """How a window slides along one axis. With ceil mode, the last may overhang the padding."""

    size: Dim
    kernel: Dim = 1  # Open only in global pooling.
    stride: int = 1
    dilation: int = 1
    before: Dim = 0  # These two are open where SAME padding depends on the size.
    after: Dim = 0
    outputs: Dim

    @property
    def reach(self) -> int:
        """The positions that the windows cover, counted from the start of the padding."""
        return (self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def leaves_image(self) -> bool:
        return self.before > 0 or self.reach > self.size


class Windowed(Workload, frozen=True):
    """A window slides over images. A one-dimensional signal is an image of height 1."""

    batch: Dim
    y: Axis
    x: Axis
    channels: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.y.size, self.x.size, self.channels)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.y.outputs, self.x.outputs, self.channels)

    def _taps(self, image: Array, padding: float, overhang: float) -> Iterator[Array]:
        """For each position in the window, row by row, what all the windows see there."""
        y, x = self.y, self.x
        widths = [(0, 0), (y.before, y.after), (x.before, x.after), (0, 0)]
        image = np.pad(image, widths, constant_values=padding)
        widths = [(0, 0), (0, y.stride), (0, x.stride), (0, 0)]
        image = np.pad(image, widths, constant_values=overhang)
        for down, across in np.ndindex(y.kernel, x.kernel):
            tap = image[:, down * y.dilation :: y.stride, across * x.dilation :: x.stride]
            yield tap[:, : y.outputs, : x.outputs]


class Conv(Windowed, frozen=True):
    operator: Literal["conv"] = "conv"
    filters: int
    groups: int = 1
    planar_input: bool = False  # The input alone is channels-first, as a model's image is.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters > 1

    @property
    def input_shapes(self) -> list[Shape]:
        if self.planar_input:
            return [(self.batch, self.channels, self.y.size, self.x.size)]
        return super().input_shapes

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.y.outputs, self.x.outputs, self.filters)

    @property
    def weight_shape(self) -> Shape:
        return (self.y.kernel, self.x.kernel, self.channels // self.groups, self.filters)

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.weight_shape[:3]) * math.prod(self.output_shape)

    @property
    def label(self) -> str:
        window, image = (
            dimensions(self.y.kernel, self.x.kernel),
            dimensions(self.y.size, self.x.size),
        )
        stride = f"/{self.x.stride}" * (self.x.stride > 1)
        return f"conv {window}{stride} on {image}, {self.channels} to {self.filters}"

    def compute(self, *arrays: Array) -> Array:
        image, weights = arrays
        if self.planar_input:
            image = image.transpose(0, 2, 3, 1)
        pixels, depth = math.prod(self.output_shape[:3]), self.channels // self.groups
        by_tap = weights.reshape(-1, depth, self.groups, self.filters // self.groups)
        total = np.zeros((self.groups, pixels, self.filters // self.groups), image.dtype)
        for tap, matrices in zip(self._taps(image, 0, 0), by_tap, strict=True):
            total += tap.reshape(pixels, self.groups, depth).swapaxes(0, 1) @ matrices.swapaxes(
                0, 1
            )
        return total.swapaxes(0, 1).reshape(self.output_shape)


class Pool(Windowed, frozen=True):
    operator: Literal["max_pool", "average_pool"]
    counts_padding: bool = False

    def compute(self, *arrays: Array) -> Array:
        (image,) = arrays
        if self.operator == "max_pool":
            return np.max(list(self._taps(image, -np.inf, -np.inf)), axis=0)
        counted = self._taps(np.ones_like(image[:1, :, :, :1]), self.counts_padding, 0)
        return np.asarray(sum(self._taps(image, 0, 0)) / sum(counted))
