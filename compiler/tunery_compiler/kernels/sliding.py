"""The loops that depthwise convolution and pooling share: each channel has a window of its own.

Nothing is padded or copied. Taps outside the image are left out: across, when the code is
written, and down, by the loop's bounds.
"""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tvm import tirx

from tunery_compiler.kernels.program import (
    Expr,
    Index,
    Program,
    Register,
    as_index,
    ceil_div,
    spans,
    splat,
)
from tunery_compiler.kernels.template import Arguments, Knobs, Template
from tunery_compiler.kernels.workloads import Axis, Windowed

Work = TypeVar("Work", bound=Windowed)

_WIDEST_UNROLLED = 32  # A window that spans more gets a loop across too.


def taps_within(axis: Axis, output: Index, low: int, high: int) -> tuple[Index, Index]:
    """The first tap of an output's window that falls in [low, high), and how many do."""
    start = as_index(output * axis.stride - axis.before)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    end = tirx.min((high - start + axis.dilation - 1) // axis.dilation, axis.kernel)
    return first, end - first


class SlidingTemplate(Template[Work]):
    initial: float

    @abstractmethod
    def combine(
        self, arguments: Arguments, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        """`total` with one more tap. Taps are numbered row by row."""

    def conclude(self, total: Expr, y: Index, x: Index) -> Expr:
        return total

    def space(self) -> Iterable[Knobs]:
        work = self.workload
        widest = min(work.x.outputs, 14) if self._unrolls else 1
        for pixels, vectors in itertools.product(range(1, widest + 1), (1, 2, 4)):
            fits = pixels * vectors + 4 <= self.target.registers
            if fits and vectors <= ceil_div(work.channels, self.target.lanes):
                yield {"pixels": pixels, "vectors": vectors}

    def estimate(self, knobs: Knobs) -> float:
        work, pixels, vectors = self.workload, knobs["pixels"], knobs["vectors"]
        loads = vectors * (pixels * min(work.x.stride, work.x.kernel) + 2 * work.x.kernel)
        per_row = max(pixels * vectors / 2, 2) * work.x.kernel + loads / 2
        per_tile = work.y.kernel * per_row + 2 * pixels * vectors + 10
        lines = work.batch * work.y.outputs
        tiles = ceil_div(work.x.outputs, pixels) * ceil_div(
            work.channels, vectors * self.target.lanes
        )
        return self.on_threads(lines * tiles * per_tile, lines)

    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None:
        work, lanes = self.workload, self.target.lanes
        with program.loop("line", work.batch * work.y.outputs, parallel=True) as line:
            for first, count in self._tiles(program, knobs["pixels"]):
                for start, length in program.pieces(
                    "channel", work.channels, knobs["vectors"] * lanes
                ):
                    channels = [(start + offset, size) for offset, size in spans(length, lanes)]
                    self._emit_tile(
                        program, arguments, line, [first + n for n in range(count)], channels
                    )

    @property
    def _unrolls(self) -> bool:
        x = self.workload.x
        return max(x.kernel * x.dilation, x.before, x.after) <= _WIDEST_UNROLLED

    def _tiles(self, program: Program, pixels: int) -> Iterator[tuple[Index, int]]:
        """Loop across a line. A tile that touches the border is written out, with an int start."""
        x = self.workload.x
        if not self._unrolls:
            yield from program.pieces("across", x.outputs, 1)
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
        work, y, x = self.workload, self.workload.y, self.workload.x
        item, output_y = line // y.outputs, line % y.outputs
        totals = [[Register(program, splat(self.initial, n)) for _, n in channels] for _ in pixels]
        with contextlib.ExitStack() as loops:

            def tap_loop(name: str, axis: Axis, output: Index) -> Index:
                if not axis.leaves_image:
                    return loops.enter_context(program.loop(name, axis.kernel))
                first, count = taps_within(axis, output, 0, axis.size)
                return first + loops.enter_context(program.loop(name, count))

            down = tap_loop("down", y, output_y)
            source_y = output_y * y.stride + down * y.dilation - y.before
            row_start = program.let((item * y.size + source_y) * x.size)
            taps = range(x.kernel) if self._unrolls else [tap_loop("tap", x, pixels[0])]
            for across, (pixel, pixel_totals) in itertools.product(
                taps, zip(pixels, totals, strict=True)
            ):
                source_x = pixel * x.stride + across * x.dilation - x.before
                if isinstance(source_x, int) and not 0 <= source_x < x.size:
                    continue
                for (channel, lanes), total in zip(channels, pixel_totals, strict=True):
                    at = (row_start + source_x) * work.channels + channel
                    value, tap = arguments.tensors[0].load(at, lanes), down * x.kernel + across
                    total.set(self.combine(arguments, total.get(), value, tap, channel))
        for pixel, pixel_totals in zip(pixels, totals, strict=True):
            for (channel, _), total in zip(channels, pixel_totals, strict=True):
                result = program.let(self.conclude(total.get(), output_y, pixel))
                arguments.output.store(line * x.outputs + pixel, channel, result)
