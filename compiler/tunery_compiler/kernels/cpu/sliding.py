"""The tiles of pooling, and of convolutions in which a channel reads only itself or a few others.

Nothing is padded or copied. Taps outside the image are left out: across, when the code is
written if the width is fixed, and down, by the loop's bounds.
"""

import contextlib
import itertools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tvm import tirx

from tunery_compiler.kernels.cpu.line_tiles import Pixels
from tunery_compiler.kernels.cpu.lines import LineTemplate, Watcher, Work, tap_loop, taps_inside
from tunery_compiler.kernels.template import Buffers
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
    splat,
)
from tunery_compiler.tir.sums import LONGEST_CHAIN, widened
from tunery_compiler.workloads import dims


def _add_parts(totals: list[list[Register]], parts: list[list[Register]]) -> None:
    for total, part in zip(itertools.chain(*totals), itertools.chain(*parts), strict=True):
        total.set(total.get() + widened(part.get()))


class SlidingTemplate(LineTemplate[Work]):
    initial: float
    totals = "float32"  # Their type.

    @abstractmethod
    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        """`total` with one more tap. Taps are numbered by row, column and layer."""

    def layers(self, program: Program) -> Iterable[Index]:
        """Loop over the depth."""
        return [0]

    def load(self, image: Memory, pixel: Index, channel: Index, lanes: int, layer: Index) -> Expr:
        return cast(self.totals, image.load(pixel * self.workload.channels + channel, lanes))

    @property
    def sums_in_parts(self) -> bool:
        """Whether short runs of taps are summed apart, and those sums in float64."""
        return False

    def conclude(self, work: Any, total: Expr, y: Index, x: Index) -> Expr:
        return total

    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: Pixels,
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        image, work = buffers.inputs[0], buffers.sizes.workload
        y, x = work.y, work.x
        item, output_y = divided(line, y.outputs)

        def registers(start: Callable[[Expr], Expr] = lambda value: value) -> list[list[Register]]:
            starts = [start(splat(self.initial, lanes, self.totals)) for _, lanes in channels]
            return [[Register(program, value) for value in starts] for _ in pixels.places]

        totals = parts = registers(widened) if self.sums_in_parts else registers()
        with contextlib.ExitStack() as loops:
            down, source_y = loops.enter_context(tap_loop(program, y, output_y))
            row_start = program.let(buffers.input_line(item * y.size + source_y) * x.size)
            first, count = taps_inside(x, pixels.first) if pixels.size == 1 else (0, x.kernel)
            if self.sums_in_parts:
                if dims.greatest(self.workload.x.kernel) > LONGEST_CHAIN:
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
            uses = defaultdict(list)
            for place, number in itertools.product(range(pixels.size), range(len(taps))):
                uses[place * x.stride + number * x.dilation].append((place, number))
            # Branches go first. Across one, LLVM would keep all that it has loaded in registers.
            reads = sorted(
                itertools.product(range(len(channels)), sorted(uses)),
                key=lambda read: read[1] not in pixels.checked,
            )
            for layer in self.layers(program):
                read = []
                for vector, offset in reads:
                    channel, lanes = channels[vector]
                    source_x = pixels.first * x.stride + taps[0] * x.dilation + offset - x.before
                    for _ in program.only_if(pixels.reads(offset, source_x, x.size)):
                        value = self.load(image, row_start + source_x, channel, lanes, layer)
                        for place, number in uses[offset]:
                            tap = (down * x.kernel + taps[number]) * self.depth + layer
                            total = parts[place][vector]
                            total.set(self.combine(buffers, total.get(), value, tap, channel))
                        if offset in pixels.checked:
                            watch([value])
                        else:
                            read.append(value)
                watch(read)
        for pixel, pixel_totals in zip(pixels.places, totals, strict=True):
            for (channel, _), total in zip(channels, pixel_totals, strict=True):
                result = program.let(self.conclude(work, total.get(), output_y, pixel))
                buffers.output.store(line * x.outputs + pixel, channel, result)
