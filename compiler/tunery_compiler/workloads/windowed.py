"""Convolution and pooling."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim, greatest, is_at_most, product, typical
from tunery_compiler.workloads.dtypes import BYTE
from tunery_compiler.workloads.signature import Shape, fixed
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
    def span(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> Dim:
        """The positions that the windows cover, counted from the start of the padding."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def leaves_image(self) -> bool:
        """Whether a window may."""
        fitting = (self.size - self.span) // self.stride + 1
        return greatest(self.before) > 0 or not is_at_most(self.outputs, fitting)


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

    @property
    def has_work(self) -> bool:
        rooms = (axis.before + axis.size + axis.after - axis.span for axis in (self.y, self.x))
        return super().has_work and min(map(typical, rooms)) >= 0

    def _taps(self, image: Array, padding: float, overhang: float) -> Iterator[Array]:
        """For each position in the window, row by row, what all the windows see there."""
        y, x = self.y, self.x
        widths = [(0, 0), fixed((y.before, y.after)), fixed((x.before, x.after)), (0, 0)]
        image = np.pad(image, widths, constant_values=padding)
        widths = [(0, 0), (0, y.stride), (0, x.stride), (0, 0)]
        image = np.pad(image, widths, constant_values=overhang)
        height, width = fixed((y.outputs, x.outputs))
        for down, across in np.ndindex(fixed((y.kernel, x.kernel))):
            tap = image[:, down * y.dilation :: y.stride, across * x.dilation :: x.stride]
            yield tap[:, :height, :width]


class Conv(Windowed, frozen=True):
    operator: Literal["conv"] = "conv"
    is_product: ClassVar[bool] = True
    filters: int
    groups: int = 1
    planar_input: bool = False  # The input alone is channels-first, as a model's image is.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters > 1

    @property
    def zero_point_shape(self) -> Shape:
        return (self.channels if self.is_depthwise else 1,)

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
        return 2 * typical(product((*self.weight_shape[:3], *self.output_shape)))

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
        shape, depth = fixed(self.output_shape), self.channels // self.groups
        pixels = shape[0] * shape[1] * shape[2]
        by_tap = weights.reshape(-1, depth, self.groups, self.filters // self.groups)
        total = np.zeros((self.groups, pixels, self.filters // self.groups), image.dtype)
        for tap, matrices in zip(self._taps(image, 0, 0), by_tap, strict=True):
            total += tap.reshape(pixels, self.groups, depth).swapaxes(0, 1) @ matrices.swapaxes(
                0, 1
            )
        return total.swapaxes(0, 1).reshape(shape)


class Pool(Windowed, frozen=True):
    operator: Literal["max_pool", "average_pool"]
    counts_padding: bool = False

    def compute(self, *arrays: Array) -> Array:
        (image,) = arrays
        if self.operator == "max_pool":
            least = 0 if self.dtypes.inputs == BYTE else -np.inf
            return np.max(list(self._taps(image, least, least)), axis=0)
        counted = self._taps(np.ones_like(image[:1, :, :, :1]), self.counts_padding, 0)
        return np.asarray(sum(self._taps(image, 0, 0)) / sum(counted))
