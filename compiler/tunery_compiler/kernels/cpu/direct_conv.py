"""Any convolution, as a product whose left rows are the windows of the flattened pixels."""

from typing import Any

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import (
    L2_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.kernels.gemm.tiling import PREFETCH, UNROLL, Gemm, Tilings
from tunery_compiler.kernels.space import Grid, Knobs, Space
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import (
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
        columns = self.workload.filters // self.workload.groups
        tilings = Tilings(_pixels(self.workload), columns, self.microkernel, self.target)
        return Grid(*tilings.tile(_MOST_ROWS), tilings.block(), PREFETCH, UNROLL)

    def estimate(self, knobs: Knobs) -> float:
        conv, product = self.workload, self._product(self.workload, knobs)
        per_pixel = conv.channels // conv.groups * conv.y.stride * conv.x.stride
        stretch = None if isinstance(conv.x.outputs, int) else typical(conv.x.outputs)
        cycles = conv.groups * costs.cycles(product, per_pixel, stretch=stretch)
        if isinstance(conv.x.outputs, int):
            addresses = product.rows / (1 if conv.x.outputs % knobs["rows"] else knobs["rows"])
        else:
            addresses = _ADDRESSES_PER_STRETCH * (
                product.blocks + typical(conv.batch * conv.y.outputs)
            )
        cycles += _CYCLES_PER_ADDRESS * addresses * product.panels * conv.groups
        size = itemsize(conv.dtypes.inputs)
        read = typical(conv.batch * conv.y.size * conv.x.size)
        if conv.groups > 1 and self.target.outgrows_cache(read * conv.channels, size):
            cycles += _CYCLES_PER_MISS * conv.groups * read
        if self._needs_copy:
            cycles += 2 * size * product.rows * per_pixel * conv.groups / L2_BYTES_PER_CYCLE
        return costs.on_threads(product, cycles, conv.groups)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        product = self._product(self.workload, knobs)
        matrices = np.split(weights.reshape(product.depth, -1), self.workload.groups, axis=1)
        return np.concatenate([product.layout.pack(matrix) for matrix in matrices])

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        conv = buffers.sizes.workload
        product = self._product(conv, knobs)
        y, x, depth = conv.y, conv.x, conv.channels // conv.groups
        (image,), (weights,) = buffers.inputs, buffers.constants
        height, width = y.size, x.size
        if self._needs_copy:
            height, width = (larger(axis.reach, axis.before + axis.size) for axis in (y, x))
            image = self._padded_copy(program, conv, image, height, width)

        def window_start(pixel: Index) -> Index:
            line, across = divided(pixel, x.outputs)
            item, output_y = divided(line, y.outputs)
            down = item * height + output_y * y.stride
            return (down * width + across * x.stride) * conv.channels

        walk = [
            (y.kernel, y.dilation * width * conv.channels),
            (x.kernel, x.dilation * conv.channels),
            (depth, 1),
        ]

        def left(group: Index) -> Left:
            run = (x.outputs, x.stride * conv.channels)
            return Left(image, lambda pixel: window_start(pixel) + group * depth, walk, run)

        GemmLoops(program, product).multiply(weights, left, buffers.output, conv.groups)

    def _padded_copy(
        self, program: Program, conv: Any, image: Memory, height: Index, width: Index
    ) -> Memory:
        y, x, channels, lanes = conv.y, conv.x, conv.channels, self.target.lanes
        padded = program.scratch("padded", conv.batch * height * width * channels, image.dtype)

        def clear(at: Index, pixels: Index) -> None:
            for start, length in program.pieces("zero", pixels * channels, lanes):
                padded.store(at + start, splat(0, length, image.dtype))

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
                            padded.store(at + across * channels + channel, image.load(source))
                else:
                    source = (item * y.size + down) * x.size * channels
                    for start, length in program.pieces("copy", x.size * channels, lanes):
                        padded.store(at + start, image.load(source + start, length))
        return padded

    @property
    def _needs_copy(self) -> bool:
        conv = self.workload
        return conv.planar_input or conv.y.leaves_image or conv.x.leaves_image

    def _product(self, conv: Any, knobs: Knobs) -> Gemm:
        taps, columns = conv.y.kernel * conv.x.kernel, conv.filters // conv.groups
        depth = taps * conv.channels // conv.groups
        return Gemm(_pixels(conv), depth, columns, knobs, self.microkernel, self.target, runs=taps)


def _pixels(conv: Conv) -> Dim:
    return conv.batch * conv.y.outputs * conv.x.outputs
