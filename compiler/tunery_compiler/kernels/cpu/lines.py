"""The loops around a window that slides over each channel: line by line, and tile by tile."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from tvm import tirx

from tunery_compiler.kernels.cpu.line_tiles import Pixels, tiles_across, unrolls
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Program,
    as_index,
    ceil_div,
    divided,
    is_known,
    spans,
)
from tunery_compiler.workloads import Axis, Windowed, dims

Work = TypeVar("Work", bound=Windowed)
Watcher = Callable[[list[Expr]], None]  # Takes the vectors that one step of a tile has read.


class Line(NamedTuple):
    """One job: some channels of a line of outputs, which are numbered through all the images."""

    number: Index
    first_channel: Index
    channels: int


def taps_within(axis: Axis, output: Index, low: Index, high: Index) -> tuple[Index, Index]:
    """The first tap of an output's window that falls in [low, high), and how many do."""
    start = as_index(output * axis.stride - axis.before)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    end = tirx.min((high - start + axis.dilation - 1) // axis.dilation, axis.kernel)
    return first, end - first


def within(program: Program, place: Index, size: Index) -> tuple[Expr, Index]:
    """Whether a place lies in an axis, and the nearest that does, which is safe to load."""
    nearest = program.let(tirx.max(tirx.min(place, size - 1), 0))
    return tirx.EQ(place, nearest), nearest


def taps_inside(axis: Axis, output: Index) -> tuple[Index, Index]:
    is_inside = is_known(*dict(axis).values()) and not axis.leaves_image
    return (0, axis.kernel) if is_inside else taps_within(axis, output, 0, axis.size)


@contextlib.contextmanager
def tap_loop(program: Program, axis: Axis, output: Index) -> Iterator[tuple[Index, Index]]:
    """Over the taps of an output's window that lie in the image, yielding each with its place."""
    first, count = taps_inside(axis, output)
    with program.loop("tap", count) as step:
        yield first + step, output * axis.stride + (first + step) * axis.dilation - axis.before


class LineTemplate(ProgramTemplate[Work]):
    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def depth(self) -> int:
        """The input channels that each output channel reads."""
        return 1

    def space(self) -> Space:
        work, most = self.workload, ceil_div(self.workload.channels, self.lanes)

        def vectors(knobs: Knobs) -> list[int]:
            room = (self.target.registers - 4) // knobs["pixels"]
            return [count for count in (1, 2, 4) if count <= min(room, most)]

        pixels = Knob("pixels", range(1, min(dims.typical(work.x.outputs), 14) + 1))
        return Grid(pixels, Knob("vectors", vectors, given=["pixels"]))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["pixels"], knobs["vectors"])

    def estimate(self, knobs: Knobs) -> float:
        work, pixels, vectors = self.workload, knobs["pixels"], knobs["vectors"]
        x, sums = work.x, pixels * vectors
        kernel, outputs, lines = map(
            dims.typical, (x.kernel, x.outputs, work.batch * work.y.outputs)
        )
        loads = vectors * (min((pixels - 1) * x.stride + kernel, pixels * kernel) + kernel)
        if not self.unrolls:
            loads = vectors * (pixels + 1) * kernel
        spills = 2 * max(sums + min(kernel, pixels) + 3 - self.target.registers, 0)
        per_row = max(sums / 2, 3) * kernel + (loads + spills) / 2
        per_tile = dims.typical(work.y.kernel) * self.depth * per_row + 2 * sums + 10
        across = ceil_div(outputs, pixels)
        if not dims.is_fixed(x.outputs):  # Other widths end in the middle of a tile, on average.
            across = (across + (outputs - 0.5) / pixels + 0.5) / 2
        tiles = across * ceil_div(work.channels, vectors * self.lanes)
        return self.on_threads(lines * tiles * per_tile, lines * self._parts(knobs))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, parts = buffers.sizes.workload, self._parts(knobs)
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
        lanes = self.lanes
        for pixels in tiles_across(program, buffers.sizes, self.workload.x, knobs["pixels"]):
            first, count = pixels.first, pixels.size
            for start, length in program.pieces("channel", line.channels, knobs["vectors"] * lanes):
                channel = line.first_channel + start
                done = first * self.workload.channels + channel * count
                self._prefetch(program, buffers, line.number, done, count * length)
                channels = [(channel + n, size) for n, size in spans(length, lanes)]
                self.emit_tile(program, buffers, line.number, pixels, channels, watch)

    def _parts(self, knobs: Knobs) -> int:
        """The jobs that a line's channels are cut into, where lines are too few to share out."""
        work, threads = self.workload, self.target.concurrency
        chunks, rest = divmod(work.channels, max(knobs["vectors"] * self.lanes, CACHE_LINE))
        lines = dims.evaluate(work.batch, lambda _: 1) * dims.typical(work.y.outputs)
        return math.gcd(threads, chunks) if lines < threads and not rest else 1

    def _prefetch(
        self, program: Program, buffers: Buffers, line: Index, done: Index, size: int
    ) -> None:
        """As much of the next line as a tile does of this one, in the order of memory."""
        work, outgrows_cache = buffers.sizes.workload, self.target.outgrows_cache
        y, x = work.y, work.x
        for _ in program.only_if(
            outgrows_cache(buffers.output.size, buffers.output.memory.itemsize)
        ):
            buffers.output.prefetch((line + 1) * x.outputs, done, size)
        is_large = outgrows_cache(math.prod(work.input_shapes[0]), buffers.inputs[0].itemsize)
        for _ in program.only_if(is_large, y.stride * x.stride <= 4):
            item, output_y = divided(line, y.outputs)
            top = item * y.size + output_y * y.stride - y.before
            for row in range(y.stride):
                at = (top + (y.kernel - 1) * y.dilation + 1 + row) * x.size * work.channels
                buffers.inputs[0].prefetch_span(at + done * x.stride, size * x.stride)

    @property
    def unrolls(self) -> bool:
        return unrolls(self.workload.x)

    @abstractmethod
    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: Pixels,
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        """`channels` has the first and the count of each vector's."""
