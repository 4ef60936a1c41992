"""A 3x3 convolution of stride 1 with up to four times fewer multiplications, and more weights.

The image is cut into overlapping patches. Once transformed, each position in a patch is one
matrix product over the channels, whose rows are the patches.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels import gemm
from tunery_compiler.kernels.epilogue import Output
from tunery_compiler.kernels.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    as_index,
    ceil_div,
    splat,
)
from tunery_compiler.kernels.template import Arguments, Knobs, ProgramTemplate
from tunery_compiler.kernels.winograd_matrices import KERNEL, OUTPUT_SIZES, transforms
from tunery_compiler.kernels.workloads import Axis, Conv, Workload
from tunery_compiler.target import Target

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
                for axis in (workload.y, workload.x)
            )
        )

    def space(self) -> Iterable[Knobs]:
        for size in OUTPUT_SIZES:
            for knobs in gemm.space(
                _patches(self.workload, size), self.workload.filters, self.target
            ):
                yield {"outputs": size} | knobs

    def estimate(self, knobs: Knobs) -> float:
        conv, plan = self.workload, _Plan(self.workload, knobs, self.target)
        product = plan.product
        vectors = product.rows * plan.positions * (conv.channels + conv.filters) / self.target.lanes
        cycles = product.cycles(conv.channels + product.panel_columns, plan.positions) + 4 * vectors
        if self.target.outgrows_cache(
            product.block_rows * plan.positions * conv.channels // _CACHES_IN_REACH
        ):
            cycles += (
                8 * product.rows * plan.positions * conv.channels / gemm.MEMORY_BYTES_PER_CYCLE
            )
        jobs = product.blocks if product.blocks > 1 else product.panels
        return self.on_threads(cycles, jobs)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        matrix = transforms(knobs["outputs"]).weights
        both_axes = np.kron(matrix, matrix).astype(np.float32)
        transformed = both_axes @ weights.reshape(KERNEL * KERNEL, -1)
        product = _Plan(self.workload, knobs, self.target).product
        return product.pack(transformed.reshape(-1, self.workload.filters))

    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None:
        image, weights = arguments.tensors
        _Plan(self.workload, knobs, self.target).emit(program, image, weights, arguments.output)


def _patches(conv: Conv, outputs: int) -> int:
    return conv.batch * ceil_div(conv.y.outputs, outputs) * ceil_div(conv.x.outputs, outputs)


class _Plan:
    def __init__(self, conv: Conv, knobs: Knobs, target: Target) -> None:
        self._conv = conv
        self._lanes = target.lanes
        self._outputs = knobs["outputs"]
        self._side = self._outputs + KERNEL - 1
        self.positions = self._side**2
        patches = _patches(conv, self._outputs)
        self.product = product = gemm.Gemm(patches, conv.channels, conv.filters, knobs, target)
        # Strides between positions. The extra line keeps a patch out of a single cache set.
        self._input_stride = product.block_rows * conv.channels + CACHE_LINE
        self._sum_stride = product.block_rows * product.panel_columns + CACHE_LINE

    def emit(self, program: Program, image: Memory, weights: Memory, output: Output) -> None:
        product = self.product
        # Threads share out the blocks or, if there is only one, the work inside it.
        whole = product.blocks == 1
        with program.loop("block", product.blocks, parallel=True) as block:
            first = block * product.block_rows
            count = product.rows if whole else tirx.min(product.rows - first, product.block_rows)
            inputs = program.scratch("inputs", self.positions * self._input_stride)
            with program.loop("patch", count, parallel=whole) as place:
                self._transform_input(program, image, first + place, inputs, place)
            with program.loop("panel", product.panels, parallel=whole) as panel:
                sums = program.scratch("sums", self.positions * self._sum_stride)
                channel = panel * product.panel_columns
                for columns in program.lengths(panel, product.columns, product.panel_columns):
                    at = channel * self.positions * product.depth
                    self._multiply(program, inputs, block, gemm.Panel(weights, at, columns), sums)
                    with program.loop("patch", count) as place:
                        for column, lanes in program.pieces("vector", columns, self._lanes):
                            at = place * product.panel_columns + column
                            pixels = self._transform_output(program, sums, at, lanes)
                            self._store(program, output, first + place, channel + column, pixels)

    def _corner(self, program: Program, patch: Index) -> tuple[Index, Index, Index]:
        """A patch's image, and the coordinates of its first output."""
        down = ceil_div(self._conv.y.outputs, self._outputs)
        across = ceil_div(self._conv.x.outputs, self._outputs)
        top, left = patch // across % down * self._outputs, patch % across * self._outputs
        return patch // (down * across), program.let(as_index(top)), program.let(as_index(left))

    def _transform_input(
        self, program: Program, image: Memory, patch: Index, inputs: Memory, place: Index
    ) -> None:
        conv = self._conv
        item, top, left = self._corner(program, patch)

        def positions(axis: Axis, corner: Index) -> list[tuple[Expr, Index]]:
            """Whether each lies in the image, and the nearest that does, which is safe to load."""
            wanted = [corner + (n - axis.before) for n in range(self._side)]
            nearest = [program.let(tirx.max(tirx.min(at, axis.size - 1), 0)) for at in wanted]
            return [(tirx.EQ(at, safe), safe) for at, safe in zip(wanted, nearest, strict=True)]

        rows, columns = positions(conv.y, top), positions(conv.x, left)
        for channel, lanes in program.pieces("vector", conv.channels, self._lanes):
            pixels = [
                [
                    tirx.Select(
                        tirx.And(row_inside, column_inside),
                        image.load(
                            ((item * conv.y.size + y) * conv.x.size + x) * conv.channels + channel,
                            lanes,
                        ),
                        splat(0, lanes),
                    )
                    for column_inside, x in columns
                ]
                for row_inside, y in rows
            ]
            transformed = _on_both_axes(program, transforms(self._outputs).inputs, pixels)
            for position, value in enumerate(value for row in transformed for value in row):
                inputs.store(position * self._input_stride + place * conv.channels + channel, value)

    def _multiply(
        self, program: Program, inputs: Memory, block: Index, panel: gemm.Panel, sums: Memory
    ) -> None:
        product = self.product
        first, depth = block * product.block_rows, product.depth
        with program.loop("position", self.positions) as position:
            inputs_at, sums_at = position * self._input_stride, position * self._sum_stride
            weights_at = panel.at + position * depth * product.padded(panel.columns)
            product.emit_block(
                program,
                gemm.Left(inputs, lambda row: inputs_at + (row - first) * depth, [(depth, 1)]),
                block,
                gemm.Panel(panel.memory, weights_at, panel.columns),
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
        return _on_both_axes(program, transforms(self._outputs).outputs, values)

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
        for y, x in np.ndindex(self._outputs, self._outputs):
            with program.when(tirx.all(top + y < height, left + x < width)):
                output.store((item * height + top + y) * width + left + x, channel, pixels[y][x])


def _on_both_axes(program: Program, matrix: Array, square: list[list[Expr]]) -> list[list[Expr]]:
    """matrix . square . matrix transposed."""

    def times_matrix(values: Sequence[Expr]) -> list[Expr]:
        named = [program.let(value) for value in values]
        return [program.let(_weighted_sum(row, named)) for row in matrix]

    columns = zip(*(times_matrix(row) for row in square), strict=True)
    return [list(row) for row in zip(*(times_matrix(column) for column in columns), strict=True)]


def _weighted_sum(factors: Array, values: Sequence[Expr]) -> Expr:
    # Starting from a factor of 1 makes every further term a single instruction.
    order = sorted(np.flatnonzero(factors).tolist(), key=lambda n: factors[n] != 1)
    total = values[order[0]] * float(factors[order[0]])
    for n in order[1:]:
        total = values[n] * float(factors[n]) + total
    return total
