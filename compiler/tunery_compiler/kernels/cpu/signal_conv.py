"""A padded 1-D convolution that pads each block of its signal just before it multiplies it.

`direct_conv` pads all of its input first, on one thread. A vocoder's signals are far longer than
the cache, so that copy costs as much as a few taps. Here the next block is fetched meanwhile.
"""

import itertools
from typing import Any

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import L2_BYTES_PER_CYCLE
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import PREFETCH, Gemm, Tilings
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    as_index,
    ceil_div,
    divided,
    larger,
    smaller,
    splat,
)
from tunery_compiler.workloads import Axis, Conv, Workload
from tunery_compiler.workloads.dims import typical

_UNROLL = 4  # The steps take turns to prefetch.
_BLOCKS_IN_CACHE = 6  # This one and the next, each with its copy and a residual.


class SignalConvTemplate(ProgramTemplate[Conv]):
    name = "signal_conv"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        if not isinstance(workload, Conv) or workload.groups > 1 or workload.planar_input:
            return False
        is_float = workload.dtypes.constants == "float32" and not workload.rounds
        return is_float and workload.y == Axis(size=1, outputs=1) and workload.x.leaves_image

    def space(self) -> Space:
        tilings = Tilings(self.workload.x.outputs, self.workload.filters, FLOAT32, self.target)
        return Grid(*tilings.tile(), tilings.block(), PREFETCH, Knob("unroll", [_UNROLL]))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])

    def estimate(self, knobs: Knobs) -> float:
        conv, product = self.workload, self._product(self.workload, knobs)
        copied = product.rows * conv.x.stride + product.blocks * typical(conv.x.span)
        cycles = costs.cycles(product, conv.channels * conv.x.stride)
        cycles += 4 * copied * conv.channels / L2_BYTES_PER_CYCLE
        pixel = conv.channels * conv.x.stride + conv.filters
        if self.target.outgrows_cache(_BLOCKS_IN_CACHE * product.block_rows * pixel):
            cycles *= 1.02
        return self.on_threads(typical(conv.batch) * cycles, conv.batch * product.blocks)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        product = self._product(self.workload, knobs)
        return product.layout.pack(weights.reshape(product.depth, -1))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        conv = buffers.sizes.workload
        product = self._product(conv, knobs)
        with program.loop("job", conv.batch * product.blocks, parallel=True) as job:
            item, block = map(program.let, divided(job, product.blocks))
            first, count = (program.let(as_index(each)) for each in product.rows_of(block))
            with program.when(count > 0):
                self._emit_block(program, buffers, product, item, block, first, count)

    def _emit_block(
        self,
        program: Program,
        buffers: Buffers,
        product: Gemm,
        item: Index,
        block: Index,
        first: Index,
        count: Index,
    ) -> None:
        conv, signal, output = buffers.sizes.workload, buffers.inputs[0], buffers.output
        x, pace, width = conv.x, conv.x.stride * conv.channels, product.panel_columns
        start, length = first * x.stride - x.before, (count - 1) * x.stride + x.span
        part = self._padded_part(program, buffers, item, program.let(start), program.let(length))
        walk = [(x.kernel, x.dilation * conv.channels), (conv.channels, 1)]
        origin, steps = program.let(item * x.outputs), product.panels * product.layout.steps
        next_start = program.let((item * x.size + start + length) * conv.channels)
        with program.loop("panel", product.panels) as panel:
            turns = itertools.cycle(range(_UNROLL))

            def prefetch(at: Index, step: Index) -> None:
                """The next block, bit by bit. Many lines at once would stall the arithmetic."""
                done, rows = panel * product.layout.steps + step, product.knobs["rows"]
                if (turn := next(turns)) == 0:
                    share = ceil_div(rows * pace, steps)
                    signal.prefetch_span(next_start + at + done * share, _UNROLL * share)
                elif turn == _UNROLL // 2:
                    share, row = ceil_div(rows * conv.filters, steps), first + count + at // pace
                    output.prefetch(origin + row, done * share, _UNROLL * share)

            def store(row: Index, column: Index, sums: Expr) -> None:
                output.store(origin + row, panel * width + column, sums)

            left = Left(part, lambda row: (row - first) * pace, walk, on_step=prefetch)
            for columns in program.lengths(panel, conv.filters, width):
                weights = Panel(buffers.constants[0], panel * width * product.depth, columns)
                GemmLoops(program, product).multiply_block(left, block, weights, store)

    def _padded_part(
        self, program: Program, buffers: Buffers, item: Index, start: Index, length: Index
    ) -> Memory:
        """So many pixels from `start`, with zeros for those outside the signal."""
        conv, lanes = buffers.sizes.workload, self.target.lanes
        size, channels = conv.x.size, conv.channels
        part = program.scratch("part", length * channels)
        low = program.let(smaller(larger(-start, 0), length))
        high = program.let(larger(smaller(size - start, length), low))
        for begin, end in ((0, low), (high, length)):
            for at, count in program.pieces("zero", (end - begin) * channels, lanes):
                part.store(begin * channels + at, splat(0, count))
        source = program.let((item * size + start + low) * channels)
        for at, count in program.pieces("copy", (high - low) * channels, lanes):
            part.store(low * channels + at, buffers.inputs[0].load(source + at, count))
        return part

    def _product(self, conv: Any, knobs: Knobs) -> Gemm:
        rows, depth = conv.x.outputs, conv.x.kernel * conv.channels
        return Gemm(rows, depth, conv.filters, knobs, FLOAT32, self.target, shares_blocks=True)
