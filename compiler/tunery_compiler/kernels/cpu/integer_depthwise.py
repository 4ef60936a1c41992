"""A depthwise convolution of bytes.

The pixels of a few rows are interleaved, so that one step of a microkernel does all their taps
for a vector of channels. Each column is interleaved once, for all the windows that hold it.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.line_tiles import Pixels
from tunery_compiler.kernels.cpu.lines import LineTemplate, Watcher, taps_inside, within
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import interleaved, resized, shuffled
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Program,
    Register,
    as_index,
    cast,
    divided,
    reinterpreted,
    splat,
)
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.dtypes import BYTE


class IntegerDepthwiseTemplate(LineTemplate[Conv]):
    name = "integer_depthwise"
    version = 1
    input_types = (BYTE,)

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Conv) and workload.is_depthwise

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        def suits(each: Microkernel) -> bool:
            """Those that widen the weights take them in 16 bits too."""
            holds_weights = self.workload.dtypes.constants == "int8" or each.left == "int16"
            return each.rows == 1 and holds_weights and not each.needs_small_weights

        found = microkernel_for(self.workload, self.target, suits)
        assert found is not None
        return found

    @property
    def cpu_features(self) -> tuple[str, ...]:
        return self.microkernel.features

    @property
    def lanes(self) -> int:
        return self.microkernel.lanes_on(self.target)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        """By band of rows, column, channel and row. Zeros fill the last band and vector."""
        height, width, _, channels = weights.shape
        step = self.microkernel.depth_step
        filled = np.pad(weights[:, :, 0], [(0, -height % step), (0, 0), (0, self.lanes)])
        return filled.reshape(-1, step, width, channels + self.lanes).transpose(0, 2, 3, 1)

    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: Pixels,
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        for channel, count in channels:
            _Tile(self, program, buffers, line, pixels, channel, count).emit()


class _Tile:
    """Padding is the zero point, which the sums' start makes up for."""

    def __init__(
        self,
        template: IntegerDepthwiseTemplate,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: Pixels,
        channel: Index,
        count: int,
    ) -> None:
        self._template, self._micro, self._lanes = template, template.microkernel, template.lanes
        self._program, self._buffers, self._line, self._pixels = program, buffers, line, pixels
        self._channel, self._count = channel, count
        self._work: Any = buffers.sizes.workload

    def emit(self) -> None:
        program, pixels, x = self._program, self._pixels, self._work.x
        image, zero_points, bias = self._buffers.inputs
        zeros = self._left([zero_points.load(self._channel, self._count)] * self._micro.depth_step)
        excess = Register(program, splat(0, self._lanes, "int32"))
        for _, _, weights in self._bands():
            for weight in weights:
                self._add(excess, zeros, weight)
        start = program.let(
            resized(bias.load(self._channel, self._count), self._lanes) - excess.get()
        )
        totals = [Register(program, start) for _ in pixels.places]
        for row_starts, first_tap, weights in self._bands():
            uses = defaultdict(list)
            for place, total in enumerate(totals):
                for number, weight in enumerate(weights):
                    uses[place * x.stride + number * x.dilation].append((total, weight))
            for offset in sorted(uses):
                column = pixels.first * x.stride + first_tap * x.dilation + offset - x.before
                values = Register(program, zeros)
                for _ in program.only_if(pixels.reads(offset, column, x.size)):
                    places = (at + column * self._work.channels for at in row_starts)
                    values.set(self._left([image.load(at, self._count) for at in places]))
                for total, weight in uses[offset]:
                    self._add(total, values.get(), weight)
        for pixel, total in zip(pixels.places, totals, strict=True):
            result = resized(total.get(), self._count)
            self._buffers.output.store(self._line * x.outputs + pixel, self._channel, result)

    def _bands(self) -> Iterator[tuple[list[Index], Index, list[Expr]]]:
        """Loop over the window. Yields where some rows start, a column, and the weights from it on.

        A row outside the image is replaced by the nearest, and its weights by zeros.
        """
        program, work, step = self._program, self._work, self._micro.depth_step
        y, x, (packed,) = work.y, work.x, self._buffers.constants
        item, output_y = divided(self._line, y.outputs)
        for first_row, height in program.pieces("band", y.kernel, step):
            top = as_index(output_y * y.stride + first_row * y.dilation - y.before)
            rows = [within(program, top + n * y.dilation, y.size) for n in range(height)]
            starts = [
                program.let((item * y.size + row) * x.size * work.channels + self._channel)
                for _, row in rows
            ]
            ones, zero = (splat(number, 1, packed.dtype) for number in (-1, 0))
            flags = [tirx.Select(is_inside, ones, zero) for is_inside, _ in rows]
            flags += [zero] * (step - height)
            mask = program.let(shuffled(interleaved(flags), list(range(step)) * self._lanes))
            with self._across() as (first_tap, taps):
                first = first_row // step * x.kernel + first_tap
                places = ((first + n) * (work.channels + self._lanes) for n in range(taps))
                weights = (
                    packed.load((at + self._channel) * step, self._lanes * step) for at in places
                )
                yield starts, first_tap, [program.let(tirx.bitwise_and(w, mask)) for w in weights]

    @contextlib.contextmanager
    def _across(self) -> Iterator[tuple[Index, int]]:
        """Yields the first of the columns that are written out, and their count."""
        if self._template.unrolls:
            yield 0, self._work.x.kernel
            return
        x, pixels = self._work.x, self._pixels
        first, count = taps_inside(x, pixels.first) if pixels.size == 1 else (0, x.kernel)
        with self._program.loop("tap", count) as tap:
            yield first + tap, 1

    def _left(self, rows: Sequence[Expr]) -> Expr:
        """Each channel's rows, side by side. What fills a last band has no weight."""
        micro, bits = self._micro, 32 // self._micro.depth_step
        if micro.depth_step == 1:
            return self._program.let(converted(micro.left, resized(rows[0], self._lanes)))
        shifted = (cast("int32", resized(r, self._lanes)) << bits * n for n, r in enumerate(rows))
        words = functools.reduce(tirx.bitwise_or, shifted)
        if micro.left == "int16":
            return self._program.let(reinterpreted(micro.left, words))
        return self._program.let(converted(micro.left, reinterpreted("uint8", words)))

    def _add(self, total: Register, values: Expr, weights: Expr) -> None:
        total.set(self._micro.multiply_add(self._program, values, weights, total.get()))
