"""The loops of a Winograd convolution, whatever its number type."""

import contextlib
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from tvm import tirx

from tunery_compiler.kernels.cpu.lines import within
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
    Square,
    Transforms,
    on_both_axes,
)
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    as_index,
    ceil_div,
    divided,
    dtype_of,
    lanes_of,
    splat,
)
from tunery_compiler.workloads import Conv


def patches_of(conv: Conv, outputs: int) -> Index:
    return conv.batch * ceil_div(conv.y.outputs, outputs) * ceil_div(conv.x.outputs, outputs)


class WinogradLoops(ABC):
    """The product's rows are the patches."""

    def __init__(
        self, program: Program, buffers: Buffers, product: Gemm, shares_blocks: bool
    ) -> None:
        self._program, self._buffers, self._product = program, buffers, product
        self._conv, self._shares_blocks = buffers.sizes.workload, shares_blocks
        self._lanes, knobs = product.lanes, product.knobs
        self._outputs = knobs["outputs"]
        self._side = self._outputs + KERNEL - 1
        self._positions = self._side**2
        most = knobs["rows"] * knobs["block"] if product.has_open_rows else product.block_rows
        # Strides between positions. The extra line keeps a patch out of a single cache set.
        line = CACHE_LINE * product.microkernel.depth_step
        self._input_stride = most * self._conv.channels + line
        self._sum_stride = most * product.panel_columns + CACHE_LINE

    @property
    @abstractmethod
    def _transforms(self) -> Transforms: ...

    @abstractmethod
    def _load(self, at: Index, lanes: int) -> Expr:
        """Some channels of a pixel, in the microkernel's type."""

    @abstractmethod
    def _weights(self, panel: Index, columns: int) -> tuple[Panel, Index]:
        """The first position's transformed weights, and the stride from one to the next."""

    @abstractmethod
    def _results(self, pixels: Square, channel: Index) -> Square:
        """What the epilogue gets of a patch's transformed sums."""

    def _guarded(self, patches: tuple[Index, Index], panel: Index) -> AbstractContextManager[None]:
        """Around the work on one panel of some `patches`, given as the first and their count."""
        return contextlib.nullcontext()

    def emit(self) -> None:
        program, product, whole = self._program, self._product, not self._shares_blocks
        micro = product.microkernel
        with program.loop("block", product.blocks, parallel=not whole) as block:
            first, count = product.rows_of(block)
            inputs = program.scratch("inputs", self._positions * self._input_stride, micro.left)
            with program.loop("patch", count, parallel=whole) as place:
                self._transform_input(first + place, inputs, place)
            with (
                program.loop("panel", product.panels, parallel=whole) as panel,
                self._guarded((first, count), panel),
            ):
                sums = program.scratch("sums", self._positions * self._sum_stride, micro.sums)
                for columns in program.lengths(panel, product.columns, product.panel_columns):
                    self._multiply(inputs, block, *self._weights(panel, columns), sums)
                    with program.loop("patch", count) as place:
                        for column, lanes in program.pieces("vector", columns, self._lanes):
                            at = place * product.panel_columns + column
                            channel = panel * product.panel_columns + column
                            pixels = self._results(self._transform_output(sums, at, lanes), channel)
                            self._store(first + place, channel, pixels)

    def _corner(self, patch: Index) -> tuple[Index, Index, Index]:
        """A patch's image, and the coordinates of its first output."""
        program = self._program
        down = ceil_div(self._conv.y.outputs, self._outputs)
        across = ceil_div(self._conv.x.outputs, self._outputs)
        line, column = divided(patch, across)
        top, left = (as_index(n * self._outputs) for n in (divided(line, down)[1], column))
        return divided(patch, down * across)[0], program.let(top), program.let(left)

    def _transform_input(self, patch: Index, inputs: Memory, place: Index) -> None:
        program, conv = self._program, self._conv
        vector = self._lanes * self._product.microkernel.depth_step
        item, *corner = self._corner(patch)
        axes, starts = (conv.y, conv.x), (corner[0] - conv.y.before, corner[1] - conv.x.before)
        is_inner = tirx.all(
            *(start >= 0 for start in starts),
            *(start + self._side <= axis.size for axis, start in zip(axes, starts, strict=True)),
        )
        # Checking each pixel costs more at open sizes, so most patches get code without that.
        for is_plain in program.cases(is_inner if self._product.has_open_rows else False):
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
            for channel, lanes in program.pieces("vector", conv.channels, vector):
                pixels = [
                    [
                        _or_zero(
                            self._load(line + x * conv.channels + channel, lanes),
                            row_inside,
                            column_inside,
                        )
                        for column_inside, x in columns
                    ]
                    for row_inside, line in lines
                ]
                transformed = on_both_axes(program, self._transforms.inputs, pixels)
                for position, value in enumerate(value for row in transformed for value in row):
                    at = position * self._input_stride + place * conv.channels + channel
                    inputs.store(at, value)

    def _multiply(
        self, inputs: Memory, block: Index, panel: Panel, stride: Index, sums: Memory
    ) -> None:
        program, product = self._program, self._product
        (first, _), depth = product.rows_of(block), product.depth
        with program.loop("position", self._positions) as position:
            inputs_at, sums_at = position * self._input_stride, position * self._sum_stride
            GemmLoops(program, product).multiply_block(
                Left(inputs, lambda row: inputs_at + (row - first) * depth, [(depth, 1)]),
                block,
                Panel(panel.memory, panel.at + position * stride, panel.columns),
                lambda row, column, total: sums.store(
                    sums_at + (row - first) * product.panel_columns + column, total
                ),
            )

    def _transform_output(self, sums: Memory, at: Index, lanes: int) -> Square:
        side = range(self._side)
        values = [
            [sums.load((y * self._side + x) * self._sum_stride + at, lanes) for x in side]
            for y in side
        ]
        return on_both_axes(self._program, self._transforms.outputs, values)

    def _store(self, patch: Index, channel: Index, pixels: Square) -> None:
        program, output = self._program, self._buffers.output
        height, width = self._conv.y.outputs, self._conv.x.outputs
        item, top, left = self._corner(patch)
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
    zeros = splat(0, lanes_of(value), dtype_of(value))
    return tirx.Select(tirx.And(row_inside, column_inside), value, zeros)
