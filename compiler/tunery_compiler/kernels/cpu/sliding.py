"""The loops of pooling, and of convolutions in which a channel reads only itself or a few others.

Nothing is padded or copied. Taps outside the image are left out: across, when the code is
written, and down, by the loop's bounds.
"""

import contextlib
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from tvm import tirx

from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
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
from tunery_compiler.tir.sums import LONGEST_CHAIN, widened
from tunery_compiler.workloads import Axis, Windowed

Work = TypeVar("Work", bound=Windowed)
Watcher = Callable[[list[Expr]], None]  # Takes the vectors that one step of a tile has read.

_WIDEST_UNROLLED = 32  # A window that spans more gets a loop across too.


class Line(NamedTuple):
    """One job: some channels of a line of outputs, which are numbered through all the images."""

    number: Index
    first_channel: Index
    channels: int


def taps_within(axis: Axis, output: Index, low: int, high: int) -> tuple[Index, Index]:
    """The first tap of an output's window that falls in [low, high), and how many do."""
    start = as_index(output * axis.stride - axis.before)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    end = tirx.min((high - start + axis.dilation - 1) // axis.dilation, axis.kernel)
    return first, end - first


def within(program: Program, place: Index, size: int) -> tuple[Expr, Index]:
    """Whether a place lies in an axis, and the nearest that does, which is safe to load."""
    nearest = program.let(tirx.max(tirx.min(place, size - 1), 0))
    return tirx.EQ(place, nearest), nearest


def _taps_inside(axis: Axis, output: Index) -> tuple[Index, Index]:
    return taps_within(axis, output, 0, axis.size) if axis.leaves_image else (0, axis.kernel)


@contextlib.contextmanager
def tap_loop(program: Program, axis: Axis, output: Index) -> Iterator[tuple[Index, Index]]:
    """Over the taps of an output's window that lie in the image, yielding each with its place."""
    first, count = _taps_inside(axis, output)
    with program.loop("tap", count) as step:
        yield first + step, output * axis.stride + (first + step) * axis.dilation - axis.before


def _add_parts(totals: list[list[Register]], parts: list[list[Register]]) -> None:
    for total, part in zip(itertools.chain(*totals), itertools.chain(*parts), strict=True):
        total.set(total.get() + widened(part.get()))


class SlidingTemplate(ProgramTemplate[Work]):
    initial: float

    @abstractmethod
    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        """`total` with one more tap. Taps are numbered by row, column and layer."""

    @property
    def depth(self) -> int:
        """The input channels that each output channel reads."""
        return 1

    def layers(self, program: Program) -> Iterable[Index]:
        """Loop over the depth."""
        return [0]

    def load(self, image: Memory, pixel: Index, channel: Index, lanes: int, layer: Index) -> Expr:
        return image.load(pixel * self.workload.channels + channel, lanes)

    @property
    def sums_in_parts(self) -> bool:
        """Whether short runs of taps are summed apart, and those sums in float64."""
        return False

    def conclude(self, total: Expr, y: Index, x: Index) -> Expr:
        return total

    def space(self) -> Space:
        work, most = self.workload, ceil_div(self.workload.channels, self.target.lanes)

        def vectors(knobs: Knobs) -> list[int]:
            room = (self.target.registers - 4) // knobs["pixels"]
            return [count for count in (1, 2, 4) if count <= min(room, most)]

        pixels = Knob("pixels", range(1, min(work.x.outputs, 14) + 1))
        return Grid(pixels, Knob("vectors", vectors, given=["pixels"]))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["pixels"], knobs["vectors"])

    def estimate(self, knobs: Knobs) -> float:
        work, pixels, vectors = self.workload, knobs["pixels"], knobs["vectors"]
        x, sums = work.x, pixels * vectors
        loads = vectors * (min((pixels - 1) * x.stride + x.kernel, pixels * x.kernel) + x.kernel)
        if not self.unrolls:
            loads = vectors * (pixels + 1) * x.kernel
        spills = 2 * max(sums + min(x.kernel, pixels) + 3 - self.target.registers, 0)
        per_row = max(sums / 2, 3) * x.kernel + (loads + spills) / 2
        per_tile = work.y.kernel * self.depth * per_row + 2 * sums + 10
        lines = work.batch * work.y.outputs
        tiles = ceil_div(work.x.outputs, pixels) * ceil_div(
            work.channels, vectors * self.target.lanes
        )
        return self.on_threads(lines * tiles * per_tile, lines * self._parts(knobs))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, parts = self.workload, self._parts(knobs)
        share = work.channels // parts
        with program.loop("job", work.batch * work.y.outputs * parts, parallel=True) as job:
            line, base = program.let(job // parts), program.let(job % parts * share)
            self.emit_line(program, buffers, knobs, Line(line, base, share))

    def emit_line(
        self,
        program: Program,
        buffers: Buffers,
        knobs: Knobs,
        line: Line,
        watch: Watcher = lambda _: None,
    ) -> None:
        lanes = self.target.lanes
        for first, count in self._tiles(program, knobs["pixels"]):
            for start, length in program.pieces("channel", line.channels, knobs["vectors"] * lanes):
                channel = line.first_channel + start
                done = first * self.workload.channels + channel * count
                self._prefetch(buffers, line.number, done, count * length)
                channels = [(channel + n, size) for n, size in spans(length, lanes)]
                pixels = [first + n for n in range(count)]
                self.emit_tile(program, buffers, line.number, pixels, channels, watch)

    def _parts(self, knobs: Knobs) -> int:
        """The jobs that a line's channels are cut into, where lines are too few to share out."""
        work, threads = self.workload, self.target.concurrency
        chunks, rest = divmod(work.channels, max(knobs["vectors"] * self.target.lanes, CACHE_LINE))
        return (
            math.gcd(threads, chunks) if work.batch * work.y.outputs < threads and not rest else 1
        )

    def _prefetch(self, buffers: Buffers, line: Index, done: Index, size: int) -> None:
        """As much of the next line as a tile does of this one, in the order of memory."""
        work, y, x = self.workload, self.workload.y, self.workload.x
        if self.target.outgrows_cache(buffers.output.size):
            buffers.output.prefetch((line + 1) * x.outputs, done, size)
        if self.target.outgrows_cache(math.prod(work.input_shapes[0])) and y.stride * x.stride <= 4:
            top = line // y.outputs * y.size + line % y.outputs * y.stride - y.before
            for row in range(y.stride):
                at = (top + (y.kernel - 1) * y.dilation + 1 + row) * x.size * work.channels
                buffers.inputs[0].prefetch_span(at + done * x.stride, size * x.stride)

    @property
    def unrolls(self) -> bool:
        x = self.workload.x
        return max(x.kernel * x.dilation, x.before, x.after) <= _WIDEST_UNROLLED

    def _tiles(self, program: Program, pixels: int) -> Iterator[tuple[Index, int]]:
        """Loop across a line. A tile that touches the border is written out, with an int start.

        Under a window too wide to unroll, such a tile is one pixel.
        """
        x = self.workload.x
        if not self.unrolls:
            first = min(ceil_div(x.before, x.stride), x.outputs)
            inside = (x.size + x.before - (x.kernel - 1) * x.dilation - 1) // x.stride + 1
            end = first + max(min(inside, x.outputs) - first, 0) // pixels * pixels
            for start, stop, size in ((0, first, 1), (first, end, pixels), (end, x.outputs, 1)):
                for offset, count in program.pieces("across", stop - start, size):
                    yield start + offset, count
            return

        def is_plain(tile: tuple[int, int]) -> bool:
            first, count = tile
            last_tap = (first + count - 1) * x.stride + (x.kernel - 1) * x.dilation - x.before
            return count == pixels and first * x.stride >= x.before and last_tap < x.size

        for plain, run in itertools.groupby(spans(x.outputs, pixels), is_plain):
            tiles = list(run)
            if plain:
                with program.loop("across", len(tiles)) as tile:
                    yield tiles[0][0] + tile * pixels, pixels
            else:
                yield from tiles

    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: list[Index],
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        image, y, x = buffers.inputs[0], self.workload.y, self.workload.x
        item, output_y = line // y.outputs, line % y.outputs

        def registers(start: Callable[[Expr], Expr] = lambda value: value) -> list[list[Register]]:
            starts = [start(splat(self.initial, lanes)) for _, lanes in channels]
            return [[Register(program, value) for value in starts] for _ in pixels]

        totals = parts = registers(widened) if self.sums_in_parts else registers()
        with contextlib.ExitStack() as loops:
            down, source_y = loops.enter_context(tap_loop(program, y, output_y))
            row_start = program.let((item * y.size + source_y) * x.size)
            first, count = _taps_inside(x, pixels[0]) if len(pixels) == 1 else (0, x.kernel)
            if self.sums_in_parts:
                if x.kernel > LONGEST_CHAIN:
                    part = loops.enter_context(program.loop("part", ceil_div(count, LONGEST_CHAIN)))
                    done = as_index(part * LONGEST_CHAIN)
                    first, count = first + done, tirx.min(count - done, LONGEST_CHAIN)
                parts = registers()
                loops.callback(_add_parts, totals, parts)
            taps = (
                range(x.kernel)
                if self.unrolls
                else [first + loops.enter_context(program.loop("tap", count))]
            )
            # From left to right, so that a value is loaded once and soon forgotten.
            uses = sorted(
                (place * x.stride + number * x.dilation, place, number)
                for place, number in itertools.product(range(len(pixels)), range(len(taps)))
            )
            for layer in self.layers(program):
                read: dict[tuple[int, int], Expr] = {}
                for (vector, (channel, lanes)), (offset, place, number) in itertools.product(
                    enumerate(channels), uses
                ):
                    source_x = pixels[place] * x.stride + taps[number] * x.dilation - x.before
                    if isinstance(source_x, int) and not 0 <= source_x < x.size:
                        continue
                    value = self.load(image, row_start + source_x, channel, lanes, layer)
                    read[vector, offset] = value
                    tap = (down * x.kernel + taps[number]) * self.depth + layer
                    total = parts[place][vector]
                    total.set(self.combine(buffers, total.get(), value, tap, channel))
                watch(list(read.values()))
        for pixel, pixel_totals in zip(pixels, totals, strict=True):
            for (channel, _), total in zip(channels, pixel_totals, strict=True):
                result = program.let(self.conclude(total.get(), output_y, pixel))
                buffers.output.store(line * x.outputs + pixel, channel, result)
