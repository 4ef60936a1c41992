"""Rotary embedding. It reads each head where the projection has left it."""

import contextlib
from collections.abc import Iterable

from tunery_compiler.kernels.bandwidth import L2_BYTES_PER_CYCLE
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.tir.program import Index, Program, equal
from tunery_compiler.workloads import Rotary, Workload, dims


class RotaryTemplate(ProgramTemplate[Rotary]):
    name = "rotary"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Rotary)

    def space(self) -> Iterable[Knobs]:
        return [{}]

    def estimate(self, knobs: Knobs) -> float:
        return 16 * dims.typical(dims.product(self.workload.output_shape)) / L2_BYTES_PER_CYCLE

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, half = buffers.sizes.workload, self.workload.depth // 2
        with contextlib.ExitStack() as loops:
            row: Index = 0
            starts = [view.offset for view in work.inputs]
            for axis, size in enumerate(work.batch):
                place = loops.enter_context(program.loop("row", size, parallel=axis == 1))
                row = program.let(row * size + place)
                pairs = zip(starts, work.inputs, strict=True)
                starts = [program.let(at + place * view.strides[axis]) for at, view in pairs]
            assert all(equal(view.strides[-1], 1) is True for view in work.inputs)
            for column, lanes in program.pieces("vector", half, self.target.lanes):
                (first, second), cosines, sines = (
                    [program.let(memory.load(at + column + part, lanes)) for part in (0, half)]
                    for memory, at in zip(buffers.inputs, starts, strict=True)
                )
                buffers.output.store(row, column, first * cosines[0] - second * sines[0])
                buffers.output.store(row, column + half, second * cosines[1] + first * sines[1])
