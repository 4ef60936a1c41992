"""Any convolution, as a product whose left rows are the windows of the flattened pixels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import (
    L2_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import Left
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.kernels.gemm.tiling import PREFETCH, UNROLL, Gemm, Tilings
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    as_index,
    divided,
    itemsize,
    larger,
    splat,
)
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.dims import Dim, typical

_MOST_ROWS = 10  # Each row's address takes a general register.
_CYCLES_PER_ADDRESS = 7
_ADDRESSES_PER_STRETCH = 10  # To find a stretch of a line of open width takes as long.
_CYCLES_PER_MISS = 10  # Each group walks the whole image, for a small part of every pixel.


class DirectConvTemplate(GemmTemplate[Conv]):
    name = "direct_conv"
    version = 2

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Conv) and not workload.is_depthwise

    def space(self) -> Space:
        columns = self.workload.filters // self._groups
        tilings = Tilings(_pixels(self.workload), columns, self.microkernel, self.target)

        def slices(knobs: Knobs) -> list[int]:
            """One for each row of the window."""
            conv = self.workload
            may_slice = self.sums_in_output and self.crowds_cache(_pixels(conv), self._depth, knobs)
            return sorted({1, typical(conv.y.kernel) if may_slice else 1})

        slicing = Knob("slices", slices, given=["rows", "vectors"], default=1)
        return Grid(*tilings.tile(_MOST_ROWS), tilings.block(), PREFETCH, UNROLL, slicing)

    def estimate(self, knobs: Knobs) -> float:
        conv, product = self.workload, self._product(self.workload, knobs)
        groups = self._groups
        per_pixel = conv.channels // groups * conv.y.stride * conv.x.stride
        stretch = None if isinstance(conv.x.outputs, int) else typical(conv.x.outputs)
        cycles = groups * knobs["slices"] * costs.cycles(product, per_pixel, stretch=stretch)
        cycles = self.with_slices(cycles, product)
        if isinstance(conv.x.outputs, int):
            addresses = product.rows / (1 if conv.x.outputs % knobs["rows"] else knobs["rows"])
        else:
            addresses = _ADDRESSES_PER_STRETCH * (
                product.blocks + typical(conv.batch * conv.y.outputs)
            )
        cycles += _CYCLES_PER_ADDRESS * addresses * product.panels * groups
        size = itemsize(conv.dtypes.inputs)
        read = typical(conv.batch * conv.y.size * conv.x.size)
        if groups > 1 and self.target.outgrows_cache(read * conv.channels, size):
            cycles += _CYCLES_PER_MISS * groups * read
        if self._needs_copy:
            cycles += 2 * size * product.rows * per_pixel * groups / L2_BYTES_PER_CYCLE
        return costs.on_threads(product, cycles, groups)

    def works_in_place(self, knobs: Knobs) -> bool:
        return knobs["slices"] == 1

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        product = self._product(self.workload, knobs)
        if (merged := self.workload.groups // self._groups) > 1:
            per_group = self.workload.filters // self.workload.groups
            owners = np.arange(self.workload.filters) // per_group % merged
            weights = np.concatenate([weights * (owners == n) for n in range(merged)], axis=2)
        by_group = np.split(weights.reshape(self._depth, -1), self._groups, axis=1)
        return self.packed(
            product, [m for each in by_group for m in np.split(each, knobs["slices"])]
        )

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        product, slices = self._product(buffers.sizes.workload, knobs), knobs["slices"]
        left = self.windows(program, buffers, slices)
        self.multiply(program, buffers, product, left, self._groups, slices)

    def windows(
        self, program: Program, buffers: Buffers, slices: int = 1
    ) -> Callable[[Index], Left]:
        """The left side of each group and slice."""
        conv = buffers.sizes.workload
        y, x, depth = conv.y, conv.x, conv.channels // self._groups
        image, height, width = buffers.inputs[0], y.size, x.size
        if self._needs_copy:
            height, width = (larger(axis.reach, axis.before + axis.size) for axis in (y, x))
            image = self._padded_copy(program, buffers, height, width)

        def window_start(pixel: Index) -> Index:
            line, across = divided(pixel, x.outputs)
            item, output_y = divided(line, y.outputs)
            down = item * height + output_y * y.stride
            return (down * width + across * x.stride) * conv.channels

        walk = [
            (y.kernel // slices, y.dilation * width * conv.channels),
            (x.kernel, x.dilation * conv.channels),
            (depth, 1),
        ]
        if self._joins_taps:
            walk[1:] = [(x.kernel * depth, 1)]
        has_slack = self._needs_copy and conv.is_integer_product

        def left(number: Index) -> Left:
            run = (x.outputs, x.stride * conv.channels)
            first = (
                number * depth
                if slices == 1
                else number // slices * depth + number % slices * walk[0][1]
            )
            return Left(image, lambda at: window_start(at) + first, walk, run, has_slack)

        return left

    def _padded_copy(
        self, program: Program, buffers: Buffers, height: Index, width: Index
    ) -> Memory:
        """In the microkernel's type. Bytes are padded with their zero point."""
        conv, image, micro = buffers.sizes.workload, buffers.inputs[0], self.microkernel
        y, x, channels = conv.y, conv.x, conv.channels
        size, lanes = conv.batch * height * width * channels, self.target.lanes
        vector = 4 * lanes // itemsize(micro.left)
        padded = program.scratch("padded", size + micro.depth_step - 1, micro.left)

        def load(memory: Memory, at: Index, length: int = 1) -> Expr:
            return converted(micro.left, memory.load(at, length))

        zero = load(buffers.inputs[1], 0) if conv.is_integer_product else splat(0, 1, micro.left)

        def clear(at: Index, pixels: Index) -> None:
            for start, length in program.pieces("zero", pixels * channels, vector, then=lanes):
                padded.store(at + start, splat(zero, length))

        if micro.depth_step > 1:  # The last window's last step may reach there.
            padded.store(size, splat(zero, micro.depth_step - 1))
        with program.loop("line", conv.batch * height, parallel=True) as line:
            item, padded_y = divided(line, height)
            down = as_index(padded_y - y.before)
            at = line * width * channels
            with program.when(tirx.any(down < 0, down >= y.size)):
                clear(at, width)
            with program.when(tirx.all(down >= 0, down < y.size)):
                clear(at, x.before)
                at += x.before * channels
                clear(at + x.size * channels, width - x.before - x.size)
                if conv.planar_input:
                    with program.loop("across", x.size) as across:
                        for channel in range(channels):
                            source = ((item * channels + channel) * y.size + down) * x.size + across
                            padded.store(at + across * channels + channel, load(image, source))
                else:
                    source = (item * y.size + down) * x.size * channels
                    for start, length in program.pieces(
                        "copy", x.size * channels, vector, then=lanes
                    ):
                        padded.store(at + start, load(image, source + start, length))
        return padded

    @property
    def _needs_copy(self) -> bool:
        conv = self.workload
        is_converted = self.microkernel.left != conv.dtypes.inputs
        return is_converted or conv.planar_input or conv.y.leaves_image or conv.x.leaves_image

    @functools.cached_property
    def _groups(self) -> int:
        """Narrow groups of integers are merged until they fill a vector, with zeros as weights.

        Those would spread a NaN among floats.
        """
        conv, lanes = self.workload, self.microkernel.lanes_on(self.target)
        if not conv.is_integer_product:
            return conv.groups
        fitting = (n for n in range(1, conv.groups) if conv.filters <= n * lanes)
        return next((n for n in fitting if conv.groups % n == 0), conv.groups)

    @property
    def _joins_taps(self) -> bool:
        """Whether steps reach across a row of the window, as few channels would not fill them."""
        conv = self.workload
        has_gaps = self._groups > 1 or conv.x.dilation > 1
        return conv.channels % self.microkernel.depth_step > 0 and not has_gaps

    @property
    def _depth(self) -> int:
        conv = self.workload
        return typical(conv.y.kernel * conv.x.kernel) * conv.channels // self._groups

    def _product(self, conv: Any, knobs: Knobs) -> Gemm:
        columns, slices = conv.filters // self._groups, knobs["slices"]
        runs = conv.y.kernel // slices * (1 if self._joins_taps else conv.x.kernel)
        sizes = _pixels(conv), self._depth // slices, columns
        return Gemm(*sizes, knobs, self.microkernel, self.target, runs)


def _pixels(conv: Conv) -> Dim:
    return conv.batch * conv.y.outputs * conv.x.outputs
