"""The loop nest of a product, whatever its microkernel."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.output import Output
from tunery_compiler.tir.lanes import resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    ceil_div,
    spans,
    splat,
)

Store = Callable[[Index, Index, Expr], None]  # Takes a row, a column and a vector.

_SHORT_LOOP = 9  # A loop of at most this many steps is written out.


@dataclass
class Left:
    """The left side. It need not be a matrix in memory: a row can be a window of an image."""

    memory: Memory
    row_start: Callable[[Index], Index]
    walk: Sequence[tuple[int, int]]  # Nested loops along a row, as (count, stride).
    run: tuple[int, int] = (1, 0)  # Rows come in runs of this length, at this stride.

    def tile_starts(self, program: Program, first: Index, rows: int, height: int) -> list[Index]:
        length, stride = self.run
        if length % height == 0:  # Each tile lies within a run, so it needs only one address.
            start = program.let(self.row_start(first))
            return [start + row * stride for row in range(rows)]
        return [program.let(self.row_start(first + row)) for row in range(rows)]


class GemmLoops:
    def __init__(self, program: Program, product: Gemm) -> None:
        self._program, self._product, self._knobs = program, product, product.knobs

    def multiply(
        self,
        weights: Memory,
        left: Callable[[Index], Left],
        output: Output,
        groups: int = 1,
        slices: int = 1,
    ) -> None:
        """Whole products, shared among the threads.

        Groups lie side by side in the output. Slices are added up in it, one after another.
        `left` and the weights are by group, and then by slice.
        """
        program, product, layout = self._program, self._product, self._product.layout
        blocks, panels = product.blocks, product.panels
        with (
            program.loop("slice", slices) as part,
            program.loop("job", groups * blocks * panels, parallel=True) as job,
        ):
            group = program.let(job // (blocks * panels))
            block = program.let(job // panels % blocks)
            panel = program.let(job % panels)
            number, first = group * slices + part, panel * layout.panel_columns
            at = number * layout.size + first * layout.depth
            first += group * product.columns
            for columns in program.lengths(panel, product.columns, layout.panel_columns):
                for tile in self._tiles(left(number), block, Panel(weights, at, columns)):
                    self._prefetch(left(number), output, tile[0][0], first, panel, columns)
                    output.add([(row, first + n, sums) for row, n, sums in tile], part, slices)

    def multiply_block(self, left: Left, block: Index, panel: Panel, store: Store) -> None:
        """One block times one panel. `store` gets columns counted from the panel's first."""
        for tile in self._tiles(left, block, panel):
            for row, column, sums in tile:
                store(row, column, sums)

    def _prefetch(
        self, left: Left, output: Output, row: Index, column: Index, panel: Index, columns: int
    ) -> None:
        """The activations of a later tile. The CPU does not foresee the order of a tile's rows."""
        product, height, target = self._product, self._knobs["rows"], self._product.target
        if target.outgrows_cache(output.size, output.memory.itemsize):
            ahead = height * (1 if product.blocks == 1 else min(self._knobs["block"], 4))
            for place in range(height):
                output.prefetch(row + ahead + place, column, columns)
        is_large = target.outgrows_cache(product.rows * product.depth, left.memory.itemsize)
        if len(left.walk) == 1 and product.blocks > 1 and is_large:
            share = ceil_div(height * product.depth, product.panels)
            at = left.row_start(row + product.block_rows) + panel * share
            left.memory.prefetch_span(at, share)

    def _tiles(
        self, left: Left, block: Index, panel: Panel
    ) -> Iterator[list[tuple[Index, int, Expr]]]:
        """Loop over a block, yielding each tile's finished vectors with their rows and columns."""
        program, product = self._program, self._product
        height, size = self._knobs["rows"], self._knobs["block"]
        tiles = ceil_div(product.rows, height)
        count = size if tiles % size == 0 else tirx.min(as_index(tiles - block * size), size)
        with program.loop("tile", count) as place:
            tile = program.let(block * size + place)
            for rows in program.lengths(tile, product.rows, height):
                starts = left.tile_starts(program, tile * height, rows, height)
                sums = self._sum_tile(left, starts, panel, place)
                vectors = spans(panel.columns, product.lanes)
                yield [
                    (tile * height + row, column, resized(total.get(), lanes))
                    for row, row_sums in enumerate(sums)
                    for (column, lanes), total in zip(vectors, row_sums, strict=True)
                ]

    def _sum_tile(
        self, left: Left, starts: list[Index], panel: Panel, place: Index
    ) -> list[list[Register]]:
        program, product, micro = self._program, self._product, self._product.microkernel
        lanes, steps = product.lanes, product.layout.steps
        # The panel's elements in one vector, and in one step.
        vector = lanes * micro.depth_step
        stride = product.layout.padded(panel.columns) * micro.depth_step
        zeros = splat(0, lanes, micro.sums)
        sums = [[Register(program, zeros) for _ in range(stride // vector)] for _ in starts]
        for step, offset, count in self._steps(left.walk):
            if self._knobs["prefetch"]:
                # Each tile of the block fetches its share of the next panel, a little per step.
                share = ceil_div(stride, self._knobs["block"])
                ahead = panel.at + steps * stride + (place * steps + step) * share
                for line in range(0, share, panel.memory.line):
                    panel.memory.prefetch(ahead + line)
            at = program.let(panel.at + step * stride)
            weights = [
                program.let(panel.memory.load(at + n, vector)) for n in range(0, stride, vector)
            ]
            for start, row_sums in zip(starts, sums, strict=True):
                values = program.let(
                    micro.broadcast(left.memory.load(start + offset, count), lanes)
                )
                for weight, total in zip(weights, row_sums, strict=True):
                    total.set(micro.multiply_add(program, values, weight, total.get()))
        return sums

    def _steps(self, walk: Sequence[tuple[int, int]]) -> Iterator[tuple[Index, Index, int]]:
        """Loop along the depth, yielding a step's number, its offset in a left row and its size."""
        program, size = self._program, self._product.microkernel.depth_step
        assert math.prod(count for count, _ in walk) == self._product.depth
        # A run that ends within a step stays a loop of its own.
        *outer, (length, stride) = (
            [*_merged(walk[:-1]), walk[-1]] if walk[-1][0] % size else _merged(walk)
        )
        assert size == 1 or stride == 1, "A step's values must be neighbours."
        whole, tail = divmod(length, size)
        with contextlib.ExitStack() as loops:
            run: Index = 0
            offset: Index = 0
            for count, outer_stride in outer:
                position = loops.enter_context(program.loop("tap", count))
                run, offset = run * count + position, offset + position * outer_stride

            def step(number: Index, count: int) -> tuple[Index, Index, int]:
                at = program.let(offset + number * (size * stride))
                return run * ceil_div(length, size) + number, at, count

            unroll = max(whole, 1) if whole <= _SHORT_LOOP else self._knobs["unroll"]
            for start, count in program.pieces("step", whole, unroll):
                yield from (step(start + n, size) for n in range(count))
            if tail:
                yield step(whole, tail)


def _merged(walk: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same walk, with one loop wherever two run through memory without a gap."""
    loops: list[tuple[int, int]] = []
    for count, stride in walk:
        if loops and loops[-1][1] == count * stride:
            loops[-1] = (loops[-1][0] * count, stride)
        elif count > 1:
            loops.append((count, stride))
    return loops or [(1, 1)]
