"""Joins tensors along their channels, and passes the result through an epilogue."""

from collections.abc import Iterable

from tunery_compiler.kernels.bandwidth import (
    L3_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.tir.program import Program
from tunery_compiler.workloads import Concatenate, Workload
from tunery_compiler.workloads.dims import typical
from tunery_compiler.workloads.dtypes import BYTE


class ConcatenateTemplate(ProgramTemplate[Concatenate]):
    name = "concatenate"
    version = 1
    input_types = ("float32", BYTE)

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Concatenate)

    def space(self) -> Iterable[Knobs]:
        return [{}]

    def estimate(self, knobs: Knobs) -> float:
        rows, channels = map(typical, self.workload.output_shape)
        return self.on_threads(8 * rows * channels / L3_BYTES_PER_CYCLE, rows)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        with program.loop("row", buffers.sizes.workload.rows, parallel=True) as row:
            first = 0
            for part, width in zip(buffers.inputs, self.workload.widths, strict=True):
                for channel, lanes in program.pieces("vector", width, self.target.lanes):
                    vector = part.load(row * width + channel, lanes)
                    buffers.output.store(row, first + channel, vector)
                first += width
