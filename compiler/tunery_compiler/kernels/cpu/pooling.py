"""Maximum and average pooling."""

import functools
import math
import operator

from tvm import tirx

from tunery_compiler.kernels.cpu.sliding import (
    Line,
    SlidingTemplate,
    Watcher,
    tap_loop,
    taps_within,
    within,
)
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import Expr, Index, Program, Register, lanes_of, splat
from tunery_compiler.tir.sums import LONGEST_CHAIN, narrowed
from tunery_compiler.workloads import Axis, Pool, Workload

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

        super().emit_line(program, buffers, knobs, line, add)
        with program.when(tirx.isnan(across_lanes(program, check.get(), operator.add))):
            self._recompute(program, buffers, line)

    def emit_tile(
        self,
        program: Program,
        buffers: Buffers,
        line: Index,
        pixels: list[Index],
        channels: list[tuple[Index, int]],
        watch: Watcher,
    ) -> None:
        """Down each column first, so that neighbouring windows share its maximum."""
        work, y, x = self.workload, self.workload.y, self.workload.x
        # A row outside the image is replaced by the nearest, which must be in the window too.
        last_top = (y.outputs - 1) * y.stride - y.before
        can_repeat = y.dilation == 1 and y.before < y.kernel and last_top < y.size
        if not (self.unrolls and can_repeat and y.kernel <= _TALLEST_UNROLLED):
            super().emit_tile(program, buffers, line, pixels, channels, watch)
            return
        image, item, top = buffers.inputs[0], line // y.outputs, line % y.outputs * y.stride
        rows = [within(program, top + n - y.before, y.size)[1] for n in range(y.kernel)]
        starts = [program.let((item * y.size + row) * x.size) for row in rows]
        for channel, lanes in channels:
            columns: dict[int, Expr] = {}
            for place, pixel in enumerate(pixels):
                window = []
                for offset in (place * x.stride + n * x.dilation for n in range(x.kernel)):
                    across = pixels[0] * x.stride + offset - x.before
                    if isinstance(across, int) and not 0 <= across < x.size:
                        continue
                    if offset not in columns:
                        places = ((start + across) * work.channels + channel for start in starts)
                        values = [program.let(image.load(at, lanes)) for at in places]
                        watch(values)
                        columns[offset] = program.let(functools.reduce(tirx.Max, values))
                    window.append(columns[offset])
                peak = functools.reduce(tirx.Max, window or [splat(self.initial, lanes)])
                buffers.output.store(line * x.outputs + pixel, channel, program.let(peak))

    def _recompute(self, program: Program, buffers: Buffers, line: Line) -> None:
        work, y, x = self.workload, self.workload.y, self.workload.x
        item, output_y = line.number // y.outputs, line.number % y.outputs
        with program.loop("pixel", x.outputs) as output_x:
            for start, lanes in program.pieces("channel", line.channels, self.target.lanes):
                peak = Register(program, splat(-math.inf, lanes))
                channel = line.first_channel + start
                with (
                    tap_loop(program, y, output_y) as (_, row),
                    tap_loop(program, x, output_x) as (_, column),
                ):
                    at = ((item * y.size + row) * x.size + column) * work.channels + channel
                    value = program.let(buffers.inputs[0].load(at, lanes))
                    # TVM's Max gives its second operand if that is NaN.
                    peak.set(tirx.Select(tirx.isnan(value), value, tirx.Max(value, peak.get())))
                buffers.output.store(line.number * x.outputs + output_x, channel, peak.get())


class AveragePoolTemplate(SlidingTemplate[Pool]):
    name = "average_pool"
    version = 2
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
        return self.workload.y.kernel * self.workload.x.kernel > LONGEST_CHAIN

    def conclude(self, total: Expr, y: Index, x: Index) -> Expr:
        count = self._counted(self.workload.y, y) * self._counted(self.workload.x, x)
        return narrowed(total) / splat(tirx.Cast("float32", count), lanes_of(total))

    def _counted(self, axis: Axis, output: Index) -> Expr:
        if self.workload.counts_padding:
            return taps_within(axis, output, -axis.before, axis.size + axis.after)[1]
        return taps_within(axis, output, 0, axis.size)[1]
