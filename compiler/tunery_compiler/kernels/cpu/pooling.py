"""Maximum and average pooling."""

import functools
import math
import operator
from typing import Any

from tvm import tirx

from tunery_compiler.kernels.cpu.line_tiles import Pixels
from tunery_compiler.kernels.cpu.lines import Line, Watcher, tap_loop, taps_within, within
from tunery_compiler.kernels.cpu.sliding import SlidingTemplate
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Program,
    Register,
    divided,
    is_known,
    lanes_of,
    splat,
)
from tunery_compiler.tir.sums import LONGEST_CHAIN, narrowed
from tunery_compiler.workloads import Axis, Pool, Workload, dims
from tunery_compiler.workloads.dtypes import BYTE

_TALLEST_UNROLLED = 13


class MaxPoolTemplate(SlidingTemplate[Pool]):
    name = "max_pool"
    version = 2
    initial = -math.inf

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.operator == "max_pool"

    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        return tirx.Max(value, total)

    def emit_line(
        self,
        program: Program,
        buffers: Buffers,
        knobs: Knobs,
        line: Line,
        watch: Watcher = lambda _: None,
    ) -> None:
        """The CPU's maximum passes over NaN. A sum of all that the line reads shows if one came."""
        lanes = self.target.lanes
        check = Register(program, splat(0, lanes))

        def add(vectors: list[Expr]) -> None:
            if whole := [resized(vector, lanes) for vector in vectors]:
                check.set(check.get() + functools.reduce(operator.add, whole))

        y = buffers.sizes.workload.y
        if is_known(y.size, y.before, y.outputs):
            super().emit_line(program, buffers, knobs, line, add)
        else:  # Only a run shows whether a window has any row, which `emit_tile` relies on.
            check.set(splat(math.nan, lanes))
            with program.when(taps_within(y, divided(line.number, y.outputs)[1], 0, y.size)[1] > 0):
                check.set(splat(0, lanes))
                super().emit_line(program, buffers, knobs, line, add)
        with program.when(tirx.isnan(across_lanes(program, check.get(), operator.add))):
            self._recompute(program, buffers, line)

    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: Pixels,
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        """Down each column first, so that neighbouring windows share its maximum."""
        work = buffers.sizes.workload
        y, x = work.y, work.x
        # A row outside the image is replaced by the nearest, which must be in the window too.
        last_top = (y.outputs - 1) * y.stride - y.before
        has_rows = not is_known(last_top, y.size) or (y.before < y.kernel and last_top < y.size)
        is_low = dims.greatest(self.workload.y.kernel) <= _TALLEST_UNROLLED
        if not (self.unrolls and is_low and y.dilation == 1 and has_rows):
            super().emit_tile(program, buffers, line, pixels, channels, watch)
            return
        item, output_y = divided(line, y.outputs)
        image, top = buffers.inputs[0], output_y * y.stride
        rows = [within(program, top + n - y.before, y.size)[1] for n in range(y.kernel)]
        starts = [program.let(buffers.input_line(item * y.size + row) * x.size) for row in rows]

        def column_peak(across: Index, channel: Index, lanes: int) -> Expr:
            places = ((start + across) * work.channels + channel for start in starts)
            values = [program.let(image.load(at, lanes)) for at in places]
            watch(values)
            return functools.reduce(tirx.Max, values)

        for channel, lanes in channels:
            columns: dict[int, Register] = {}
            for place, pixel in enumerate(pixels.places):
                window = []
                for offset in (place * x.stride + n * x.dilation for n in range(x.kernel)):
                    across = pixels.first * x.stride + offset - x.before
                    if (is_inside := pixels.reads(offset, across, x.size)) is False:
                        continue
                    if offset not in columns:
                        columns[offset] = Register(program, splat(self.initial, lanes))
                        for _ in program.only_if(is_inside):
                            columns[offset].set(column_peak(across, channel, lanes))
                    window.append(columns[offset].get())
                peak = functools.reduce(tirx.Max, window or [splat(self.initial, lanes)])
                buffers.output.store(line * x.outputs + pixel, channel, program.let(peak))

    def _recompute(self, program: Program, buffers: Buffers, line: Line) -> None:
        work = buffers.sizes.workload
        y, x = work.y, work.x
        item, output_y = divided(line.number, y.outputs)
        with program.loop("pixel", x.outputs) as output_x:
            for start, lanes in program.pieces("channel", line.channels, self.target.lanes):
                peak = Register(program, splat(-math.inf, lanes))
                channel = line.first_channel + start
                with (
                    tap_loop(program, y, output_y) as (_, row),
                    tap_loop(program, x, output_x) as (_, column),
                ):
                    pixel = buffers.input_line(item * y.size + row) * x.size + column
                    at = pixel * work.channels + channel
                    value = program.let(buffers.inputs[0].load(at, lanes))
                    # TVM's Max gives its second operand if that is NaN.
                    peak.set(tirx.Select(tirx.isnan(value), value, tirx.Max(value, peak.get())))
                buffers.output.store(line.number * x.outputs + output_x, channel, peak.get())


class ByteMaxPoolTemplate(SlidingTemplate[Pool]):
    name = "byte_max_pool"
    version = 1
    input_types = (BYTE,)
    initial, totals = 0, BYTE

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.operator == "max_pool"

    @property
    def lanes(self) -> int:
        return 4 * self.target.lanes

    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        return tirx.Max(value, total)


class AveragePoolTemplate(SlidingTemplate[Pool]):
    name = "average_pool"
    version = 2
    input_types = ("float32", BYTE)
    initial = 0.0

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.operator == "average_pool"

    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        return total + value

    @property
    def sums_in_parts(self) -> bool:
        return dims.greatest(self.workload.y.kernel * self.workload.x.kernel) > LONGEST_CHAIN

    def conclude(self, work: Any, total: Expr, y: Index, x: Index) -> Expr:
        count = self._counted(work.y, y) * self._counted(work.x, x)
        return narrowed(total) / splat(tirx.Cast("float32", count), lanes_of(total))

    def _counted(self, axis: Axis, output: Index) -> Expr:
        if self.workload.counts_padding:
            return taps_within(axis, output, -axis.before, axis.size + axis.after)[1]
        return taps_within(axis, output, 0, axis.size)[1]
