"""The loops of a Winograd convolution, whatever its number type."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager

from tvm import tirx

from tunery_compiler.kernels.cpu.lines import within
from tunery_compiler.kernels.cpu.winograd.matrices import Square, Transforms, on_both_axes
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.output import Output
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

# Of a stride of 2, down and across. In this order, those that share a shift of 0 are neighbours.
PHASES = (0, 1), (0, 0), (1, 0), (1, 1)


def patches_of(conv: Conv, outputs: int) -> Index:
    return conv.batch * ceil_div(conv.y.outputs, outputs) * ceil_div(conv.x.outputs, outputs)


def taps_of(conv: Conv) -> int:
    """Along an axis, of the filter for one phase of the stride."""
    return int(ceil_div(conv.x.kernel, conv.x.stride))


class WinogradLoops(ABC):
    """The product's rows are the patches."""

    def __init__(
        self, program: Program, buffers: Buffers, product: Gemm, shares_blocks: bool
    ) -> None:
        self._program, self._buffers, self._product = program, buffers, product
        self._conv, self._shares_blocks = buffers.sizes.workload, shares_blocks
        self._lanes, knobs = product.lanes, product.knobs
        self._outputs = knobs["outputs"]
        self._side = self._outputs + taps_of(self._conv) - 1
        self._positions = self._side**2
        self._read = self._conv  # How the patches lie in what `_load` reads.
        most = self._most_patches
        # Strides between positions. The extra line keeps a patch out of a single cache set.
        line = CACHE_LINE * product.microkernel.depth_step
        self._input_stride = most * self._pitch + line
        self._sum_stride = most * product.panel_columns + CACHE_LINE

    @property
    @abstractmethod
    def _transforms(self) -> Transforms: ...

    @abstractmethod
    def _load(self, at: Index, lanes: int) -> Expr:
        """Some channels of a pixel, in the microkernel's type."""

    @abstractmethod
    def _multiply(
        self, inputs: Memory, block: Index, panel: Index, columns: int, sums: Memory
    ) -> None:
        """At every position."""

    @abstractmethod
    def _results(self, pixels: Square, channel: Index) -> Square:
        """What the epilogue gets of a patch's transformed sums."""

    def _guarded(self, patches: tuple[Index, Index], panel: Index) -> AbstractContextManager[None]:
        """Around the work on one panel of some `patches`, given as the first and their count."""
        return contextlib.nullcontext()

    def emit(self) -> None:
        self.prepare()
        with self._program.loop("block", self._product.blocks, self._shares_blocks) as block:
            self.emit_block(block, self._buffers.output)

    def prepare(self) -> None:  # noqa: B027
        """Writes what comes before any block."""

    def emit_block(self, block: Index, output: Output, skipped: Index = 0) -> None:
        """The product's first row is the patch after those that are `skipped`."""
        program, product, self._output = self._program, self._product, output
        first, count = product.rows_of(block)
        inputs = self._transformed(first := skipped + first, count)
        with (
            program.loop("panel", product.panels, parallel=not self._shares_blocks) as panel,
            self._guarded((first, count), panel),
        ):
            size, dtype = self._positions * self._sum_stride, product.microkernel.sums
            sums = program.scratch("sums", size, dtype)
            for columns in program.lengths(panel, product.columns, product.panel_columns):
                self._multiply(inputs, block, panel, columns, sums)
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

    @property
    def _most_patches(self) -> int:
        """Of a block."""
        product, knobs = self._product, self._product.knobs
        return int(knobs["rows"] * knobs["block"] if product.has_open_rows else product.block_rows)

    @property
    def _pitch(self) -> int:
        """From one transformed patch to the next, at one position."""
        return int(self._product.depth)

    def _transformed(self, first: Index, count: Index) -> Memory:
        """The patches of one block."""
        program, dtype = self._program, self._product.microkernel.left
        inputs = program.scratch("inputs", self._positions * self._input_stride, dtype)
        with program.loop("patch", count, parallel=not self._shares_blocks) as place:
            for channel, square in self._transform_input(first + place):
                at = place * self._pitch + channel
                for position, value in enumerate(itertools.chain(*square)):
                    inputs.store(at + position * self._input_stride, value)
        return inputs

    def _transform_input(self, patch: Index) -> Iterator[tuple[Index, Square]]:
        """Loop along the product's depth, yielding a vector's place there and its transform."""
        program, conv = self._program, self._read
        vector = self._lanes * self._product.microkernel.depth_step
        (item, *corner), stride = self._corner(patch), conv.x.stride
        with program.loop("phase", stride**2) as phase:
            shifts = (0, 0) if stride == 1 else (phase // 2, 1 - (phase + 1) // 2 % 2)  # `PHASES`.
            pairs = zip((conv.y, conv.x), corner, shifts, strict=True)
            starts = [output * stride + shift - axis.before for axis, output, shift in pairs]
            for rows, columns in self._pixels_of(starts):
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
                    square = on_both_axes(program, self._transforms.inputs, pixels)
                    yield phase * conv.channels + channel, square

    def _pixels_of(self, starts: list[Index]) -> Iterator[list[list[tuple[Expr | None, Index]]]]:
        """A patch's rows and columns, each with whether it lies in the image, if it may not."""
        program, conv = self._program, self._read
        axes = list(zip((conv.y, conv.x), starts, strict=True))
        steps = range(0, self._side * conv.x.stride, conv.x.stride)
        is_inner: Expr | bool = conv is not self._conv  # A copy has room for every patch.
        # Checking each pixel costs more at open sizes, so most patches get code without that.
        if self._product.has_open_rows and not is_inner:
            is_inner = tirx.all(
                *(start >= 0 for start in starts),
                *(start + steps[-1] < axis.size for axis, start in axes),
            )
        for is_plain in program.cases(is_inner):
            yield [
                [(None, at + n) if is_plain else within(program, at + n, axis.size) for n in steps]
                for axis, at in axes
            ]

    def _multiply_by(
        self, inputs: Memory, block: Index, panel: Panel, stride: Index, sums: Memory
    ) -> None:
        """Transformed weights: `panel` for the first position, and the next at each `stride`."""
        with self._program.loop("position", self._positions) as position:
            weights = Panel(panel.memory, panel.at + position * stride, panel.columns)
            self._multiply_at(position, self._product, inputs, 0, block, weights, sums)

    def _multiply_at(
        self,
        position: Index,
        product: Gemm,
        inputs: Memory,
        channel: Index,
        block: Index,
        weights: Panel,
        sums: Memory,
    ) -> None:
        """The product's depth starts at `channel`."""
        (first, _), walk = product.rows_of(block), [(product.depth, 1)]
        inputs_at, sums_at = position * self._input_stride + channel, position * self._sum_stride
        GemmLoops(self._program, product).multiply_block(
            Left(inputs, lambda row: inputs_at + (row - first) * self._pitch, walk),
            block,
            weights,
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
        program, output = self._program, self._output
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
