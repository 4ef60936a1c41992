"""The loops of pooling, and of convolutions in which a channel reads only itself or a few others.

Nothing is padded or copied. Taps outside the image are left out: across, when the code is
written, and down, by the loop's bounds.
"""

import contextlib
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tvm import tirx

from tunery_compiler.kernels.program import (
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
from tunery_compiler.kernels.template import Arguments, Knobs, ProgramTemplate
from tunery_compiler.kernels.workloads import Axis, Windowed

Work = TypeVar("Work", bound=Windowed)

_WIDEST_UNROLLED = 32  # A window that spans more gets a loop across too.


def taps_within(axis: Axis, output: Index, low: int, high: int) -> tuple[Index, Index]:
    """The first tap of an output's window that falls in [low, high), and how many do."""
    start = as_index(output * axis.stride - axis.before)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    end = tirx.min((high - start + axis.dilation - 1) // axis.dilation, axis.kernel)
    return first, end - first


class SlidingTemplate(ProgramTemplate[Work]):
    initial: float

    @abstractmethod
    def combine(
        self, arguments: Arguments, total: Expr, value: Expr, tap: Index, channel: Index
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

    def conclude(self, total: Expr, y: Index, x: Index) -> Expr:
        return total

    def space(self) -> Iterable[Knobs]:
        work = self.workload
        for pixels, vectors in itertools.product(range(1, min(work.x.outputs, 14) + 1), (1, 2, 4)):
            fits = pixels * vectors + 4 <= self.target.registers
            if fits and vectors <= ceil_div(work.channels, self.target.lanes):
                yield {"pixels": pixels, "vectors": vectors}

    def estimate(self, knobs: Knobs) -> float:
        work, pixels, vectors = self.workload, knobs["pixels"], knobs["vectors"]
        x, sums = work.x, pixels * vectors
        loads = vectors * (min((pixels - 1) * x.stride + x.kernel, pixels * x.kernel) + x.kernel)
        if not self._unrolls:
            loads = vectors * (pixels + 1) * x.kernel
        spills = 2 * max(sums + min(x.kernel, pixels) + 3 - self.target.registers, 0)
        per_row = max(sums / 2, 3) * x.kernel + (loads + spills) / 2
        per_tile = work.y.kernel * self.depth * per_row + 2 * sums + 10
        lines = work.batch * work.y.outputs
        tiles = ceil_div(work.x.outputs, pixels) * ceil_div(
            work.channels, vectors * self.target.lanes
        )
        return self.on_threads(lines * tiles * per_tile, lines * self._parts(knobs))

    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None:
        work, lanes = self.workload, self.target.lanes
        parts = self._parts(knobs)
        share, chunk = work.channels // parts, knobs["vectors"] * lanes
        with program.loop("job", work.batch * work.y.outputs * parts, parallel=True) as job:
            line, base = program.let(job // parts), program.let(job % parts * share)
            for first, count in self._tiles(program, knobs["pixels"]):
                for start, length in program.pieces("channel", share, chunk):
                    self._prefetch(
                        arguments,
                        line,
                        first * work.channels + (base + start) * count,
                        count * length,
                    )
                    channels = [(base + start + n, size) for n, size in spans(length, lanes)]
                    pixels = [first + n for n in range(count)]
                    self._emit_tile(program, arguments, line, pixels, channels)

    def _parts(self, knobs: Knobs) -> int:
        """The jobs that a line's channels are cut into, where lines are too few to share out."""
        work, threads = self.workload, self.target.concurrency
        chunks, rest = divmod(work.channels, max(knobs["vectors"] * self.target.lanes, CACHE_LINE))
        return (
            math.gcd(threads, chunks) if work.batch * work.y.outputs < threads and not rest else 1
        )

    def _prefetch(self, arguments: Arguments, line: Index, done: Index, size: int) -> None:
        """As much of the next line as a tile does of this one, in the order of memory."""
        work, y, x = self.workload, self.workload.y, self.workload.x
        if self.target.outgrows_cache(arguments.output.size):
            arguments.output.prefetch((line + 1) * x.outputs, done, size)
        if self.target.outgrows_cache(math.prod(work.input_shapes[0])) and y.stride * x.stride <= 4:
            top = line // y.outputs * y.size + line % y.outputs * y.stride - y.before
            for row in range(y.stride):
                at = (top + (y.kernel - 1) * y.dilation + 1 + row) * x.size * work.channels
                arguments.tensors[0].prefetch_span(at + done * x.stride, size * x.stride)

    @property
    def _unrolls(self) -> bool:
        x = self.workload.x
        return max(x.kernel * x.dilation, x.before, x.after) <= _WIDEST_UNROLLED

    def _tiles(self, program: Program, pixels: int) -> Iterator[tuple[Index, int]]:
        """Loop across a line. A tile that touches the border is written out, with an int start.

        Under a window too wide to unroll, such a tile is one pixel.
        """
        x = self.workload.x
        if not self._unrolls:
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

    def _emit_tile(
        self,
        program: Program,
        arguments: Arguments,
        line: Index,
        pixels: list[Index],
        channels: list[tuple[Index, int]],
    ) -> None:
        image, y, x = arguments.tensors[0], self.workload.y, self.workload.x
        item, output_y = line // y.outputs, line % y.outputs
        totals = [[Register(program, splat(self.initial, n)) for _, n in channels] for _ in pixels]
        with contextlib.ExitStack() as loops:

            def tap_loop(name: str, axis: Axis, output: Index, is_inside: bool = False) -> Index:
                if is_inside or not axis.leaves_image:
                    return loops.enter_context(program.loop(name, axis.kernel))
                first, count = taps_within(axis, output, 0, axis.size)
                return first + loops.enter_context(program.loop(name, count))

            down = tap_loop("down", y, output_y)
            source_y = output_y * y.stride + down * y.dilation - y.before
            row_start = program.let((item * y.size + source_y) * x.size)
            taps = (
                range(x.kernel)
                if self._unrolls
                else [tap_loop("tap", x, pixels[0], len(pixels) > 1)]
            )
            # From left to right, so that a value is loaded once and soon forgotten.
            uses = sorted(
                (place * x.stride + number * x.dilation, place, number)
                for place, number in itertools.product(range(len(pixels)), range(len(taps)))
            )
            for layer in self.layers(program):
                for (vector, (channel, lanes)), (_, place, number) in itertools.product(
                    enumerate(channels), uses
                ):
                    source_x = pixels[place] * x.stride + taps[number] * x.dilation - x.before
                    if isinstance(source_x, int) and not 0 <= source_x < x.size:
                        continue
                    value = self.load(image, row_start + source_x, channel, lanes, layer)
                    tap = (down * x.kernel + taps[number]) * self.depth + layer
                    total = totals[place][vector]
                    total.set(self.combine(arguments, total.get(), value, tap, channel))
        for pixel, pixel_totals in zip(pixels, totals, strict=True):
            for (channel, _), total in zip(channels, pixel_totals, strict=True):
                result = program.let(self.conclude(total.get(), output_y, pixel))
                arguments.output.store(line * x.outputs + pixel, channel, result)
