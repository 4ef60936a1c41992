"""Products of two run-time matrices. Each panel of the right side is packed, then used up."""

from collections.abc import Iterable

from tunery_compiler.kernels import gemm
from tunery_compiler.kernels.template import Buffers, Knobs, ProgramTemplate
from tunery_compiler.tir.program import Index, Memory, Program, ceil_div, spans, splat
from tunery_compiler.workloads import MatMul, Workload


class MatMulTemplate(ProgramTemplate[MatMul]):
    name = "matmul"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, MatMul)

    def space(self) -> Iterable[Knobs]:
        rows = self.workload.rows
        for knobs in gemm.space(rows, self.workload.columns, self.target, prefetch=False):
            if knobs["block"] == ceil_div(rows, knobs["rows"]):  # So a panel is packed once.
                yield knobs

    def estimate(self, knobs: Knobs) -> float:
        batch, product = self.workload.batch, self._product(knobs)
        packing = 2 * product.packed_size / self.target.lanes
        cycles = batch * (product.arithmetic_cycles() + packing)
        return self.on_threads(cycles, batch * product.panels)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, product = self.workload, self._product(knobs)
        lefts, rights = buffers.inputs
        with program.loop("job", work.batch * product.panels, parallel=True) as job:
            item, panel = program.let(job // product.panels), program.let(job % product.panels)
            first_row, first_column = item * work.rows, panel * product.panel_columns
            left = gemm.Left(lefts, lambda row: (first_row + row) * work.depth, [(work.depth, 1)])
            for columns in program.lengths(panel, work.columns, product.panel_columns):
                at = item * work.depth * work.columns + first_column
                product.emit_block(
                    program,
                    left,
                    0,
                    self._pack_panel(program, rights, at, columns, product.padded(columns)),
                    lambda row, column, sums: buffers.output.store(
                        first_row + row, first_column + column, sums
                    ),
                )

    def _pack_panel(
        self, program: Program, source: Memory, at: Index, columns: int, width: int
    ) -> gemm.Panel:
        work, lanes = self.workload, self.target.lanes
        packed = program.scratch("panel", work.depth * width)
        with program.loop("step", work.depth) as step:
            if columns < width:  # Leftover memory may hold subnormal numbers, which are slow.
                packed.store((step + 1) * width - lanes, splat(0, lanes))
            for column, length in spans(columns, lanes):
                vector = source.load(at + step * work.columns + column, length)
                packed.store(step * width + column, vector)
        return gemm.Panel(packed, 0, columns)

    def _product(self, knobs: Knobs) -> gemm.Gemm:
        work = self.workload
        return gemm.Gemm(work.rows, work.depth, work.columns, knobs, self.target)
