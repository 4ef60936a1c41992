"""Transposes matrices square by square, in registers."""

from collections.abc import Iterable

from tunery_compiler.kernels.bandwidth import (
    MEMORY_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.lanes import resized, transposed
from tunery_compiler.tir.program import CACHE_LINE, Program, ceil_div, divided
from tunery_compiler.workloads import Transpose, Workload
from tunery_compiler.workloads.dims import typical
from tunery_compiler.workloads.dtypes import BYTE


class TransposeTemplate(ProgramTemplate[Transpose]):
    name = "transpose"
    version = 1
    input_types = ("float32", BYTE)

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Transpose)

    def space(self) -> Iterable[Knobs]:
        """A job is a strip of the result's `rows`."""
        return [{"rows": lines * CACHE_LINE} for lines in (2, 1, 4)]

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"])

    def estimate(self, knobs: Knobs) -> float:
        batch, rows, columns = map(typical, self.workload.output_shape)
        cycles = 8 * batch * rows * columns / MEMORY_BYTES_PER_CYCLE
        return self.on_threads(cycles, batch * ceil_div(rows, knobs["rows"]))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, lanes, (source,) = buffers.sizes.workload, self.target.lanes, buffers.inputs
        strips = ceil_div(work.rows, knobs["rows"])
        with program.loop("job", work.batch * strips, parallel=True) as job:
            item, strip = map(program.let, divided(job, strips))
            for height in program.lengths(strip, work.rows, knobs["rows"]):
                for column, width in program.pieces("across", work.columns, lanes):
                    for place, count in program.pieces("down", height, lanes):
                        row = strip * knobs["rows"] + place
                        at = (item * work.columns + column) * work.rows + row
                        starts = [at + min(n, width - 1) * work.rows for n in range(lanes)]
                        square = [resized(source.load(start, count), lanes) for start in starts]
                        for n, vector in enumerate(transposed(program, square)[:count]):
                            result = resized(vector, width)
                            buffers.output.store(item * work.rows + row + n, column, result)
