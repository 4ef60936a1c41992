"""A 3x3 convolution of stride 1 with up to four times fewer multiplications, and more weights.

The image is cut into overlapping patches. Once transformed, each position in a patch is one
matrix product over the channels, whose rows are the patches.
"""

import functools
import math
import operator
from typing import Any

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import (
    MEMORY_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.cpu.lines import within
from tunery_compiler.kernels.cpu.winograd_fallback import Fallback, packed_signs
from tunery_compiler.kernels.cpu.winograd_matrices import (
    KERNEL,
    OUTPUT_SIZES,
    on_both_axes,
    transforms,
)
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import PREFETCH, UNROLL, Gemm, Tilings
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.output import Output
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    ceil_div,
    divided,
    lanes_of,
    splat,
)
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.dims import Dim, greatest, is_fixed, typical

_FEWEST_CHANNELS = 8  # Below this, the transforms cost more than the products save.
_CACHES_IN_REACH = 2  # Transformed inputs of more than so many L2 caches go to memory and back.


class WinogradConvTemplate(ProgramTemplate[Conv]):
    name = "winograd_conv"
    version = 2

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return (
            isinstance(workload, Conv)
            and workload.groups == 1
            and not workload.planar_input
            and min(workload.channels, workload.filters) >= _FEWEST_CHANNELS
            and all(
                (axis.kernel, axis.stride, axis.dilation) == (KERNEL, 1, 1)
                # A patch reads the nearest pixel in place of padding, so there must be one.
                and (is_fixed(axis.size) or greatest(axis.before + axis.after) < KERNEL)
                for axis in (workload.y, workload.x)
            )
        )

    def space(self) -> Space:
        tilings = Tilings(
            self._patches, self.workload.filters, FLOAT32, self.target, given=["outputs"]
        )
        size = Knob("outputs", OUTPUT_SIZES)
        return Grid(size, *tilings.tile(), tilings.block(), PREFETCH, UNROLL)

    def algorithm_of(self, knobs: Knobs) -> str:
        return f"{self.name} {knobs['outputs']}"

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])

    def estimate(self, knobs: Knobs) -> float:
        conv, winograd = self.workload, self._winograd(knobs)
        product = winograd.product
        vectors = (
            product.rows * winograd.positions * (conv.channels + conv.filters) / self.target.lanes
        )
        cycles = (
            costs.cycles(product, conv.channels + product.panel_columns, winograd.positions)
            + 4 * vectors
        )
        if self.target.outgrows_cache(
            product.block_rows * winograd.positions * conv.channels // _CACHES_IN_REACH
        ):
            cycles += 8 * product.rows * winograd.positions * conv.channels / MEMORY_BYTES_PER_CYCLE
        jobs = product.blocks if product.blocks > 1 else product.panels
        return self.on_threads(cycles, jobs)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        matrix = transforms(knobs["outputs"]).weights
        both_axes = np.kron(matrix, matrix).astype(np.float32)
        transformed = both_axes @ weights.reshape(KERNEL * KERNEL, -1)
        product = self._winograd(knobs).product
        panels = product.layout.pack(transformed.reshape(-1, self.workload.filters))
        return np.concatenate([panels, packed_signs(weights, product)])

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        (image,), (weights,) = buffers.inputs, buffers.constants
        self._winograd(knobs, buffers.sizes.workload).emit(program, image, weights, buffers.output)

    @functools.cached_property
    def _counts(self) -> dict[int, Dim]:
        """Arithmetic on open sizes is too slow to repeat in each estimate."""
        return {outputs: _patches(self.workload, outputs) for outputs in OUTPUT_SIZES}

    def _patches(self, knobs: Knobs) -> Dim:
        return self._counts[knobs["outputs"]]

    def _winograd(self, knobs: Knobs, in_a_run: Any = None) -> "_Winograd":
        """Threads share out the blocks or, if there is typically one, the work inside it."""
        patches = _patches(in_a_run, knobs["outputs"]) if in_a_run else self._patches(knobs)
        shares_blocks = typical(self._patches(knobs)) > knobs["rows"] * knobs["block"]
        return _Winograd(in_a_run or self.workload, patches, knobs, self.target, shares_blocks)


def _patches(conv: Conv, outputs: int) -> Index:
    return conv.batch * ceil_div(conv.y.outputs, outputs) * ceil_div(conv.x.outputs, outputs)


class _Winograd:
    def __init__(
        self, conv: Any, patches: Index, knobs: Knobs, target: Target, shares_blocks: bool
    ) -> None:
        self._conv, self._shares_blocks = conv, shares_blocks
        self._lanes = target.lanes
        self._outputs = knobs["outputs"]
        self._side = self._outputs + KERNEL - 1
        self.positions = self._side**2
        self.product = product = Gemm(
            patches,
            conv.channels,
            conv.filters,
            knobs,
            FLOAT32,
            target,
            shares_blocks=shares_blocks,
        )
        most = knobs["rows"] * knobs["block"] if product.has_open_rows else product.block_rows
        # Strides between positions. The extra line keeps a patch out of a single cache set.
        self._input_stride = most * conv.channels + CACHE_LINE
        self._sum_stride = most * product.panel_columns + CACHE_LINE

    def emit(self, program: Program, image: Memory, weights: Memory, output: Output) -> None:
        product, whole = self.product, not self._shares_blocks
        with program.loop("block", product.blocks, parallel=not whole) as block:
            first, count = product.rows_of(block)
            inputs = program.scratch("inputs", self.positions * self._input_stride)
            with program.loop("patch", count, parallel=whole) as place:
                self._transform_input(program, image, first + place, inputs, place)
            with program.loop("panel", product.panels, parallel=whole) as panel:
                sums = program.scratch("sums", self.positions * self._sum_stride)
                channel = panel * product.panel_columns
                check = Register(program, splat(0, self._lanes))
                for columns in program.lengths(panel, product.columns, product.panel_columns):
                    at = channel * self.positions * product.depth
                    self._multiply(program, inputs, block, Panel(weights, at, columns), sums)
                    with program.loop("patch", count) as place:
                        for column, lanes in program.pieces("vector", columns, self._lanes):
                            at = place * product.panel_columns + column
                            pixels = self._transform_output(program, sums, at, lanes)
                            self._store(program, output, first + place, channel + column, pixels)
                            # Every position of a patch goes into one of its corners.
                            corners = (
                                pixels[0][0] + pixels[0][-1] + (pixels[-1][0] + pixels[-1][-1])
                            )
                            check.set(check.get() + resized(corners, self._lanes))
                total = across_lanes(program, check.get(), operator.add)
                with program.when(tirx.Not(tirx.abs(total) < math.inf)):
                    self._recompute(program, image, weights, output, (first, count), panel)

    def _recompute(
        self,
        program: Program,
        image: Memory,
        weights: Memory,
        output: Output,
        patches: tuple[Index, Index],
        panel: Index,
    ) -> None:
        """`patches` are the first and their count."""
        conv, size, (first, count) = self._conv, self._outputs, patches
        vectors = self.product.panel_columns // self._lanes
        left_over = as_index(ceil_div(conv.filters, self._lanes) - panel * vectors)
        with program.loop("vector", tirx.min(left_over, vectors)) as vector:
            fallback = Fallback(program, conv, self._lanes, panel * vectors + vector)
            fallback.unpack(weights, self.product, size)
            with program.loop("pixel", count * size * size) as pixel:
                item, top, left = self._corner(program, first + pixel // (size * size))
                y, x = program.let(top + pixel // size % size), program.let(left + pixel % size)
                with program.when(tirx.all(y < conv.y.outputs, x < conv.x.outputs)):
                    fallback.store(image, output, item, y, x)

    def _corner(self, program: Program, patch: Index) -> tuple[Index, Index, Index]:
        """A patch's image, and the coordinates of its first output."""
        down = ceil_div(self._conv.y.outputs, self._outputs)
        across = ceil_div(self._conv.x.outputs, self._outputs)
        line, column = divided(patch, across)
        top, left = (as_index(n * self._outputs) for n in (divided(line, down)[1], column))
        return divided(patch, down * across)[0], program.let(top), program.let(left)

    def _transform_input(
        self, program: Program, image: Memory, patch: Index, inputs: Memory, place: Index
    ) -> None:
        conv = self._conv
        item, *corner = self._corner(program, patch)
        axes, starts = (conv.y, conv.x), (corner[0] - conv.y.before, corner[1] - conv.x.before)
        is_inner = tirx.all(
            *(start >= 0 for start in starts),
            *(start + self._side <= axis.size for axis, start in zip(axes, starts, strict=True)),
        )
        # Checking each pixel costs more at open sizes, so most patches get code without that.
        for is_plain in program.cases(is_inner if self.product.has_open_rows else False):
            rows, columns = (
                [
                    (None, start + n) if is_plain else within(program, start + n, axis.size)
                    for n in range(self._side)
                ]
                for axis, start in zip(axes, starts, strict=True)
            )
            lines = [
                (inside, program.let((item * conv.y.size + y) * conv.x.size * conv.channels))
                for inside, y in rows
            ]
            for channel, lanes in program.pieces("vector", conv.channels, self._lanes):
                pixels = [
                    [
                        _or_zero(
                            image.load(line + x * conv.channels + channel, lanes),
                            row_inside,
                            column_inside,
                        )
                        for column_inside, x in columns
                    ]
                    for row_inside, line in lines
                ]
                transformed = on_both_axes(program, transforms(self._outputs).inputs, pixels)
                for position, value in enumerate(value for row in transformed for value in row):
                    at = position * self._input_stride + place * conv.channels + channel
                    inputs.store(at, value)

    def _multiply(
        self, program: Program, inputs: Memory, block: Index, panel: Panel, sums: Memory
    ) -> None:
        product = self.product
        (first, _), depth = product.rows_of(block), product.depth
        with program.loop("position", self.positions) as position:
            inputs_at, sums_at = position * self._input_stride, position * self._sum_stride
            weights_at = panel.at + position * depth * product.layout.padded(panel.columns)
            GemmLoops(program, product).multiply_block(
                Left(inputs, lambda row: inputs_at + (row - first) * depth, [(depth, 1)]),
                block,
                Panel(panel.memory, weights_at, panel.columns),
                lambda row, column, total: sums.store(
                    sums_at + (row - first) * product.panel_columns + column, total
                ),
            )

    def _transform_output(
        self, program: Program, sums: Memory, at: Index, lanes: int
    ) -> list[list[Expr]]:
        side = range(self._side)
        values = [
            [sums.load((y * self._side + x) * self._sum_stride + at, lanes) for x in side]
            for y in side
        ]
        return on_both_axes(program, transforms(self._outputs).outputs, values)

    def _store(
        self,
        program: Program,
        output: Output,
        patch: Index,
        channel: Index,
        pixels: list[list[Expr]],
    ) -> None:
        height, width = self._conv.y.outputs, self._conv.x.outputs
        item, top, left = self._corner(program, patch)
        rows, columns = program.let(height - top), program.let(width - left)
        for y, row in enumerate(pixels):
            for _ in program.only_if(y == 0 or y < rows):
                first = program.let((item * height + top + y) * width + left)
                for x, value in enumerate(row):
                    for _ in program.only_if(x == 0 or x < columns):
                        output.store(first + x, channel, value)


def _or_zero(value: Expr, row_inside: Expr | None, column_inside: Expr | None) -> Expr:
    if row_inside is None:
        return value
    return tirx.Select(tirx.And(row_inside, column_inside), value, splat(0, lanes_of(value)))
