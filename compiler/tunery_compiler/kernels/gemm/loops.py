"""The loop nest of a product, whatever its microkernel."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    cast,
    ceil_div,
    divided,
    equal,
    is_known,
    larger,
    smaller,
    spans,
    splat,
)

Store = Callable[[Index, Index, Expr], None]  # Takes a row, a column and a vector.
# Takes a vector's first column. It loops, yielding a step's number and more weights for that step.
ExtraSteps = Callable[[Index], Iterable[tuple[Index, Expr]]]

_NEAR_BYTES = 1024  # How far a lone tile prefetches.
_SHORT_LOOP = 9  # A loop of at most this many steps is written out.


@dataclass
class Left:
    """The left side. It need not be a matrix in memory: a row can be a window of an image."""

    memory: Memory
    row_start: Callable[[Index], Index]
    walk: Sequence[tuple[Index, Index]]  # Nested loops along a row, as (count, stride).
    run: tuple[Index, int] = (1, 0)  # Rows come in runs of this length, at this stride.
    # Integers may be read past the end of the last loop, if there is memory: their weights are 0.
    reads_whole_steps: bool = False
    # Called in each step of a whole tile, with where its first row starts and the step's number.
    on_step: Callable[[Index, Index], None] = lambda start, step: None

    def tile_starts(self, program: Program, first: Index, rows: int, height: int) -> list[Index]:
        length, stride = self.run
        if length % height == 0:  # Each tile lies within a run, so it needs only one address.
            start = program.let(self.row_start(first))
            return [start + row * stride for row in range(rows)]
        return [program.let(self.row_start(first + row)) for row in range(rows)]

    def stretches(
        self, program: Program, first: Index, count: Index
    ) -> Iterator[tuple["Left", Index, Index]]:
        """Some rows, cut where runs of an open length end. So no tile has to divide by that.

        Yields a left side that holds for one stretch, its first row and their count.
        """
        length, stride = self.run
        if is_known(length):
            yield self, first, count
            return
        run = program.let(divided(first, length)[0])
        with program.loop("run", divided(first + count - 1, length)[0] + 1 - run) as place:
            low = program.let(larger((run + place) * length, first))
            high = program.let(smaller((run + place + 1) * length, first + count))
            origin = program.let(self.row_start(low) - low * stride)
            stretch = replace(self, row_start=lambda row: origin + row * stride, run=(1, 0))
            yield stretch, low, high - low


class Correction(NamedTuple):
    """What is added to a product's sums."""

    start: Callable[[Index, int], Expr]  # Their first values, for a column and so many lanes.
    finish: Callable[[Index, Index, Expr], Expr] = lambda row, column, sums: sums
    extra_steps: ExtraSteps = lambda column: ()


class _Finished(NamedTuple):
    """Some or all of a tile's sums, with their rows and columns."""

    vectors: list[tuple[Index, Index, Expr]]
    is_short: bool = False


class GemmLoops:
    def __init__(
        self, program: Program, product: Gemm, correction: Correction | None = None
    ) -> None:
        self._program, self._product, self._knobs = program, product, product.knobs
        sums = product.microkernel.sums
        self._correction = correction or Correction(lambda _, lanes: splat(0, lanes, sums))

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
            if product.has_open_rows and groups == 1:
                group, block = 0, program.let(job // panels)
            else:
                group = program.let(divided(job, blocks * panels)[0])
                block = program.let(divided(job // panels, blocks)[1])
            panel = program.let(job % panels)
            number, first = group * slices + part, panel * layout.panel_columns
            at = number * layout.size + first * layout.depth
            first += group * product.columns
            for columns in program.lengths(panel, product.columns, layout.panel_columns):
                for tile in self._tiles(left(number), block, Panel(weights, at, columns, first)):
                    if not tile.is_short:
                        row = tile.vectors[0][0]
                        self._prefetch(left(number), output, row, first, panel, columns)
                    vectors = [
                        (row, first + n, self._correction.finish(row, first + n, sums))
                        for row, n, sums in tile.vectors
                    ]
                    output.add(vectors, part, slices)

    def multiply_block(self, left: Left, block: Index, panel: Panel, store: Store) -> None:
        """One block times one panel. `store` gets columns counted from the panel's first."""
        for tile in self._tiles(left, block, panel):
            for row, column, sums in tile.vectors:
                store(row, column, self._correction.finish(row, column, sums))

    def _prefetch(
        self, left: Left, output: Output, row: Index, column: Index, panel: Index, columns: int
    ) -> None:
        """The activations of a later tile. The CPU does not foresee the order of a tile's rows."""
        product, height, target = self._product, self._knobs["rows"], self._product.target
        has_blocks = product.has_open_rows or product.blocks > 1
        for _ in self._program.only_if(target.outgrows_cache(output.size, output.memory.itemsize)):
            ahead = height * (min(self._knobs["block"], 4) if has_blocks else 1)
            for place in range(height):
                output.prefetch(row + ahead + place, column, columns)
        is_large = target.outgrows_cache(product.rows * product.depth, left.memory.itemsize)
        for _ in self._program.only_if(len(left.walk) == 1, product.blocks > 1, is_large):
            share = ceil_div(height * product.depth, product.panels)
            at = left.row_start(row + product.block_rows) + panel * share
            left.memory.prefetch_span(at, share)

    def _tiles(self, left: Left, block: Index, panel: Panel) -> Iterator[_Finished]:
        """Loop over a block."""
        program, product = self._program, self._product
        if product.has_open_rows or not is_known(panel.columns):
            first, count = (program.let(as_index(each)) for each in product.rows_of(block))
            done = Register(program, as_index(0))
            for is_step in program.cases(product.takes_steps and equal(count, 1)):
                if is_step:
                    starts = [program.let(left.row_start(first))]
                    sums = self._sum_tile(left, starts, panel, 0, 1, is_short=True)
                    yield self._finished(sums, first, panel.columns)._replace(is_short=True)
                    continue
                for stretch in left.stretches(program, first, count):
                    yield from self._open_tiles(*stretch, panel, done)
            return
        height, size, tiles = self._knobs["rows"], product.block_tiles, product.tiles
        count = size if tiles % size == 0 else tirx.min(as_index(tiles - block * size), size)
        with program.loop("tile", count) as place:
            tile = program.let(block * size + place)
            for rows in program.lengths(tile, product.rows, height):
                starts = left.tile_starts(program, tile * height, rows, height)
                sums = self._sum_tile(left, starts, panel, place, size)
                yield self._finished(sums, tile * height, panel.columns)

    def _open_tiles(
        self, left: Left, first: Index, count: Index, panel: Panel, done: Register
    ) -> Iterator[_Finished]:
        """Whole tiles, and then short ones. Code for every length of a tail would be slow to build.

        With tiles of 6 rows and of 4, 14 rows are 6 + 4 + 4, and 15 are 6 + 6 + 3 of 4.
        `done` counts the block's tiles.
        """
        program, product = self._program, self._product
        height, short = self._knobs["rows"], product.short_rows
        rest = count % height
        wastes_less = tirx.all(count >= height, -(rest + height) % short < -rest % short)
        whole, width = count // height - cast("int64", wastes_less), panel.columns
        if not is_known(width):  # Only short tiles can leave out columns.
            width = product.panel_columns
            whole = tirx.Select(panel.columns < width, as_index(0), whole)
        whole, before = program.let(whole), program.let(done.get())
        shorts = program.let(ceil_div(count - whole * height, short))
        done.set(before + whole + shorts)
        tiles = program.let(larger(product.block_tiles, whole + shorts))
        with program.loop("tile", whole) as place:
            row = program.let(first + place * height)
            starts = left.tile_starts(program, row, height, height)
            sums = self._sum_tile(left, starts, panel, before + place, tiles)
            yield self._finished(sums, row, width)
        with program.loop("tile", shorts) as place:
            row = program.let(first + whole * height + place * short)
            rows = program.let(smaller(first + count - row, short))
            starts = [program.let(left.row_start(row + smaller(n, rows - 1))) for n in range(short)]
            sums = self._sum_tile(left, starts, panel, before + whole + place, tiles, is_short=True)
            yield from self._row_by_row(sums, row, rows, panel.columns)

    def _finished(self, sums: list[list[Expr]], first: Index, columns: int) -> _Finished:
        vectors = spans(columns, self._product.lanes)
        return _Finished(
            [
                (first + row, column, resized(total, lanes))
                for row, row_sums in enumerate(sums)
                for (column, lanes), total in zip(vectors, row_sums, strict=True)
            ]
        )

    def _row_by_row(
        self, sums: list[list[Expr]], first: Index, rows: Index, columns: Index
    ) -> Iterator[_Finished]:
        """Through memory, so that a loop can leave out the rows and columns that are too many."""
        program, product = self._program, self._product
        lanes, width = product.lanes, product.layout.width(columns)
        spilled = program.scratch(
            "tile", len(sums) * width, product.microkernel.sums, on_stack=True
        )
        for place, total in enumerate(itertools.chain(*sums)):
            spilled.store(place * lanes, total)
        with program.loop("row", rows) as row:
            for column, length in program.unrolled("vector", columns, lanes):
                value = program.let(spilled.load(row * width + column, length))
                yield _Finished([(first + row, column, value)], is_short=True)

    def _sum_tile(
        self,
        left: Left,
        starts: list[Index],
        panel: Panel,
        place: Index,
        tiles: Index,
        is_short: bool = False,
    ) -> list[list[Expr]]:
        """The sums of the tile at `place` among its block's `tiles`."""
        program, product, micro = self._program, self._product, self._product.microkernel
        lanes, steps = product.lanes, product.layout.steps
        # The panel's elements in one vector, and in one step.
        vector = lanes * micro.depth_step
        stride = product.layout.width(panel.columns) * micro.depth_step
        firsts = [
            program.let(micro.in_every_row(self._correction.start(panel.first + n * lanes, lanes)))
            for n in range(stride // vector)
        ]
        # The rows of each step. Where they do not come out even, the last is done twice.
        bands = [
            (starts[n:] + starts[-1:])[: micro.rows] for n in range(0, len(starts), micro.rows)
        ]
        sums = [[Register(program, first) for first in firsts] for _ in bands]
        # Open rows may leave a block few tiles, which then have more to prefetch.
        fewest_tiles = 1 if is_short else 2 if product.has_open_rows else product.block_tiles
        distance = steps * stride
        if is_short:  # A lone tile only waits for memory, which streams faster from nearby.
            near = as_index(_NEAR_BYTES // panel.memory.itemsize)
            distance = tirx.Select(as_index(tiles) > 1, as_index(distance), near)
        for step, offset, count in self._steps(left.walk, unrolls=not is_short):
            if not is_short:
                left.on_step(starts[0], step)
            if self._knobs["prefetch"]:
                # Each tile of the block fetches its share of the next panel, a little per step.
                share = ceil_div(stride, tiles)
                ahead = panel.at + distance + (place * steps + step) * share
                for line in range(0, ceil_div(stride, fewest_tiles), panel.memory.line):
                    panel.memory.prefetch(ahead + line)
            at = program.let(panel.at + step * stride)
            weights = [
                program.let(panel.memory.load(at + n, vector)) for n in range(0, stride, vector)
            ]
            count = micro.depth_step if left.reads_whole_steps else count
            for band, band_sums in zip(bands, sums, strict=True):
                rows = [left.memory.load(start + offset, count) for start in band]
                values = program.let(micro.broadcast(rows, lanes))
                for weight, total in zip(weights, band_sums, strict=True):
                    total.set(micro.multiply_add(program, values, weight, total.get()))
        for n, column_sums in enumerate(zip(*sums, strict=True)):
            for step, weight in self._correction.extra_steps(panel.first + n * lanes):
                offset = program.let(_offset_of(step * micro.depth_step, left.walk))
                for band, total in zip(bands, column_sums, strict=True):
                    rows = [left.memory.load(start + offset, micro.depth_step) for start in band]
                    values = micro.broadcast(rows, lanes)
                    total.set(micro.multiply_add(program, values, weight, total.get()))
        by_band = ([micro.by_row(total.get()) for total in band] for band in sums)
        return [list(row) for band in by_band for row in zip(*band, strict=True)][: len(starts)]

    def _steps(
        self, walk: Sequence[tuple[Index, Index]], unrolls: bool
    ) -> Iterator[tuple[Index, Index, int]]:
        """Loop along the depth, yielding a step's number, its offset in a left row and its size."""
        program, size = self._program, self._product.microkernel.depth_step
        assert equal(math.prod(count for count, _ in walk), self._product.depth) is not False
        # A run that ends within a step stays a loop of its own.
        is_whole = equal(walk[-1][0] % size, 0) is True
        *outer, (length, stride) = _merged(walk) if is_whole else [*_merged(walk[:-1]), walk[-1]]
        assert size == 1 or stride == 1, "A step's values must be neighbours."
        whole, tail = divided(length, size)
        with contextlib.ExitStack() as loops:
            run: Index = 0
            offset: Index = 0
            for count, outer_stride in outer:
                position = loops.enter_context(program.loop("tap", count))
                run, offset = run * count + position, offset + position * outer_stride

            def step(number: Index, count: int) -> tuple[Index, Index, int]:
                at = program.let(offset + number * (size * stride))
                return run * ceil_div(length, size) + number, at, count

            is_written_out = is_known(whole) and whole <= _SHORT_LOOP
            unroll = max(whole, 1) if is_written_out else self._knobs["unroll"]
            for start, count in program.pieces("step", whole, unroll if unrolls else 1):
                yield from (step(start + n, size) for n in range(count))
            for count in range(1, size):
                for _ in program.only_if(equal(tail, count)):
                    yield step(whole, count)


def _offset_of(depth: Index, walk: Sequence[tuple[Index, Index]]) -> Index:
    """Where a left row has that element."""
    (_, outermost), *inner = _merged(walk)
    offset: Index = 0
    for count, stride in reversed(inner):
        depth, place = divided(depth, count)
        offset += place * stride
    return offset + depth * outermost


def _merged(walk: Sequence[tuple[Index, Index]]) -> list[tuple[Index, Index]]:
    """The same walk, with one loop wherever two run through memory without a gap."""
    loops: list[tuple[Index, Index]] = []
    for count, stride in walk:
        if loops and equal(loops[-1][1], count * stride) is True:
            loops[-1] = (loops[-1][0] * count, stride)
        elif equal(count, 1) is not True:
            loops.append((count, stride))
    return loops or [(1, 1)]
