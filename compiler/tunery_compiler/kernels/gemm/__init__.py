"""The matrix product inside the dense, convolution and matmul templates.

The right side is packed into panels of columns. A tile of rows times one panel is summed in
registers. Tiles are grouped in blocks: a block visits every panel before the next block starts.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.output import Output
from tunery_compiler.kernels.template import Knobs
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import resized
from tunery_compiler.tir.program import (
    CACHE_LINE,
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

# A typical core, for estimates only.
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 24
L3_BYTES_PER_CYCLE = 16
MEMORY_BYTES_PER_CYCLE = 8

_MOST_ROWS, _MOST_VECTORS = 14, 8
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


def tile_shapes(rows: int, columns: int, target: Target) -> list[tuple[int, int]]:
    """As (rows, vectors). All use a good share of the registers."""
    shapes = [
        (height, vectors)
        for height in range(1, min(rows, _MOST_ROWS) + 1)
        for vectors in range(1, min(ceil_div(columns, target.lanes), _MOST_VECTORS) + 1)
        # The sums, one row of the panel and one broadcast value must fit the registers.
        if height * vectors + vectors + 1 <= target.registers
    ]
    most_sums = max(height * vectors for height, vectors in shapes)
    return [shape for shape in shapes if math.prod(shape) >= 0.55 * most_sums]


def space(rows: int, columns: int, target: Target, prefetch: bool = True) -> Iterator[Knobs]:
    for height, vectors in tile_shapes(rows, columns, target):
        tiles = ceil_div(rows, height)
        block_counts = {ceil_div(tiles, size) for size in (1, 4, 16, tiles)} | {target.concurrency}
        blocks = sorted({ceil_div(tiles, count) for count in block_counts})
        for block, ahead, unroll in itertools.product(blocks, range(1 + prefetch), (1, 4)):
            yield {
                "rows": height,
                "vectors": vectors,
                "block": block,
                "prefetch": ahead,
                "unroll": unroll,
            }


class Gemm:
    def __init__(self, rows: int, depth: int, columns: int, knobs: Knobs, target: Target) -> None:
        self.rows, self.depth, self.columns = rows, depth, columns
        self._knobs = knobs
        self._target = target
        self.panel_columns = knobs["vectors"] * target.lanes
        self.block_rows = min(rows, knobs["rows"] * knobs["block"])
        self.panels = ceil_div(columns, self.panel_columns)
        self.blocks = ceil_div(rows, self.block_rows)
        self.packed_size = depth * self.padded(columns)

    def padded(self, columns: int) -> int:
        return ceil_div(columns, self._target.lanes) * self._target.lanes

    def pack(self, matrix: Array) -> Array:
        """Panel after panel, each row by row, with zeros up to a whole vector."""
        matrix = np.pad(matrix, [(0, 0), (0, self.padded(self.columns) - self.columns)])
        starts = range(0, self.columns, self.panel_columns)
        return np.concatenate([matrix[:, at : at + self.panel_columns].ravel() for at in starts])

    def arithmetic_cycles(self) -> float:
        def tile_cycles(height: int, vectors: int) -> float:
            step = max(
                height * vectors / _FMAS_PER_CYCLE,
                (height + vectors + self._knobs["prefetch"]) / _LOADS_PER_CYCLE,
                vectors * self._target.lanes * 4 / L2_BYTES_PER_CYCLE,
                _FMA_LATENCY,
            )
            # Loads and the loop's own instructions never hide completely.
            step += 0.1 * (height + vectors + self._knobs["prefetch"]) + 0.2 / self._knobs["unroll"]
            return self.depth * step + 2 * height * vectors + 20

        vectors = ceil_div(self.columns, self._target.lanes)
        return sum(
            tiles * panels * tile_cycles(height, width)
            for tiles, height in _counted(self.rows, self._knobs["rows"])
            for panels, width in _counted(vectors, self._knobs["vectors"])
        )

    def cycles(self, left_row_size: int, products: int = 1) -> float:
        """For `products` whose weights start cold, and which share the cache."""
        room = self._target.hardware.l2_bytes / 2
        weight_bytes = 4 * self.packed_size * products
        block_bytes = 4 * self.block_rows * left_row_size * products
        fetching = weight_bytes / MEMORY_BYTES_PER_CYCLE
        if weight_bytes > room:
            fetching += (self.blocks - 1) * weight_bytes / L3_BYTES_PER_CYCLE
        total = self.arithmetic_cycles() * products
        if block_bytes > room:
            total += self.blocks * self.panels * block_bytes / L3_BYTES_PER_CYCLE / 6
        hidden = 0.8 if self._knobs["prefetch"] and self._knobs["block"] > 1 else 0.3
        return total + fetching - hidden * min(total, fetching)

    def on_threads(self, cycles: float, groups: int = 1) -> float:
        """The time of the first thread in `emit`, which gets no short block if there is another."""
        jobs = groups * self.blocks * self.panels
        share = ceil_div(jobs, self._target.concurrency) / jobs
        if groups == 1:
            share *= self.blocks * self.block_rows / self.rows
        return cycles * min(share, 1)

    def emit(
        self,
        program: Program,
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
        with (
            program.loop("slice", slices) as part,
            program.loop("job", groups * self.blocks * self.panels, parallel=True) as job,
        ):
            group = program.let(job // (self.blocks * self.panels))
            block = program.let(job // self.panels % self.blocks)
            panel = program.let(job % self.panels)
            product, first = group * slices + part, panel * self.panel_columns
            at = product * self.packed_size + first * self.depth
            first += group * self.columns
            for columns in program.lengths(panel, self.columns, self.panel_columns):
                for tile in self._tiles(program, left(product), block, Panel(weights, at, columns)):
                    self._prefetch(left(product), output, tile[0][0], first, panel, columns)
                    output.add([(row, first + n, sums) for row, n, sums in tile], part, slices)

    def _prefetch(
        self, left: Left, output: Output, row: Index, column: Index, panel: Index, columns: int
    ) -> None:
        """The activations of a later tile. The CPU does not foresee the order of a tile's rows."""
        height = self._knobs["rows"]
        if self._target.outgrows_cache(output.size):
            ahead = height * (1 if self.blocks == 1 else min(self._knobs["block"], 4))
            for place in range(height):
                output.prefetch(row + ahead + place, column, columns)
        is_matrix = len(left.walk) == 1
        if is_matrix and self.blocks > 1 and self._target.outgrows_cache(self.rows * self.depth):
            share = ceil_div(height * self.depth, self.panels)
            left.memory.prefetch_span(left.row_start(row + self.block_rows) + panel * share, share)

    def emit_block(
        self, program: Program, left: Left, block: Index, panel: "Panel", store: Store
    ) -> None:
        """One block times one panel. `store` gets columns counted from the panel's first."""
        for tile in self._tiles(program, left, block, panel):
            for row, column, sums in tile:
                store(row, column, sums)

    def _tiles(
        self, program: Program, left: Left, block: Index, panel: "Panel"
    ) -> Iterator[list[tuple[Index, int, Expr]]]:
        """Loop over a block, yielding each tile's finished vectors with their rows and columns."""
        height, size = self._knobs["rows"], self._knobs["block"]
        tiles = ceil_div(self.rows, height)
        count = size if tiles % size == 0 else tirx.min(as_index(tiles - block * size), size)
        with program.loop("tile", count) as place:
            tile = program.let(block * size + place)
            for rows in program.lengths(tile, self.rows, height):
                starts = left.tile_starts(program, tile * height, rows, height)
                sums = self._sum_tile(program, left, starts, panel, place)
                vectors = spans(panel.columns, self._target.lanes)
                yield [
                    (tile * height + row, column, resized(total.get(), lanes))
                    for row, row_sums in enumerate(sums)
                    for (column, lanes), total in zip(vectors, row_sums, strict=True)
                ]

    def _sum_tile(
        self, program: Program, left: Left, starts: list[Index], panel: "Panel", place: Index
    ) -> list[list[Register]]:
        lanes, width = self._target.lanes, self.padded(panel.columns)
        sums = [[Register(program, splat(0, lanes)) for _ in range(width // lanes)] for _ in starts]
        for step, offset in self._steps(program, left.walk):
            if self._knobs["prefetch"]:
                # Each tile of the block fetches its share of the next panel, a little per step.
                share = ceil_div(width, self._knobs["block"])
                ahead = panel.at + self.depth * width + (place * self.depth + step) * share
                for line in range(0, share, CACHE_LINE):
                    panel.memory.prefetch(ahead + line)
            at = program.let(panel.at + step * width)
            weights = [
                program.let(panel.memory.load(at + n, lanes)) for n in range(0, width, lanes)
            ]
            for start, row_sums in zip(starts, sums, strict=True):
                value = program.let(splat(left.memory.load(start + offset), lanes))
                for weight, total in zip(weights, row_sums, strict=True):
                    total.set(value * weight + total.get())
        return sums

    def _steps(
        self, program: Program, walk: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[Index, Index]]:
        """Loop along the depth, yielding the step's number and its offset in a left row."""
        assert math.prod(count for count, _ in walk) == self.depth
        *outer, (inner_count, inner_stride) = _merged(walk)
        with contextlib.ExitStack() as loops:
            step: Index = 0
            offset: Index = 0
            for count, stride in outer:
                position = loops.enter_context(program.loop("tap", count))
                step, offset = step * count + position, offset + position * stride
            unroll = inner_count if inner_count <= _SHORT_LOOP else self._knobs["unroll"]
            for start, length in program.pieces("step", inner_count, unroll):
                for inner in (start + n for n in range(length)):
                    yield step * inner_count + inner, program.let(offset + inner * inner_stride)


@dataclass
class Panel:
    memory: Memory
    at: Index
    columns: int


def _counted(total: int, size: int) -> list[tuple[int, int]]:
    whole, tail = divmod(total, size)
    return [(whole, size), (1 if tail else 0, tail)]


def _merged(walk: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same walk, with one loop wherever two run through memory without a gap."""
    loops: list[tuple[int, int]] = []
    for count, stride in walk:
        if loops and loops[-1][1] == count * stride:
            loops[-1] = (loops[-1][0] * count, stride)
        elif count > 1:
            loops.append((count, stride))
    return loops or [(1, 1)]
