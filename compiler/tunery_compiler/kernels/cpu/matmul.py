"""Products of two run-time matrices. Each panel of the right side is packed, then used up."""

from tunery_compiler.kernels.gemm import costs, zero_points
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.kernels.gemm.tiling import UNROLL, Gemm, Tilings
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    cast,
    ceil_div,
    divided,
    splat,
)
from tunery_compiler.workloads import MatMul, Workload
from tunery_compiler.workloads.dims import greatest, typical
from tunery_compiler.workloads.small_weights import DEEPEST_IN_INT32


class MatMulTemplate(GemmTemplate[MatMul]):
    name = "matmul"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, MatMul)

    def space(self) -> Space:
        work = self.workload
        tile = Tilings(work.rows, work.columns, self.microkernel, self.target).tile()
        rows = typical(work.rows)
        block = Knob("block", lambda knobs: [ceil_div(rows, knobs["rows"])], given=["rows"])
        return Grid(*tile, block, Knob("prefetch", [0]), UNROLL)

    def estimate(self, knobs: Knobs) -> float:
        batch, product = typical(self.workload.batch), self._product(self.workload, knobs)
        packing = 2 * product.layout.size / product.lanes
        cycles = batch * (costs.arithmetic_cycles(product) + packing)
        return self.on_threads(cycles, batch * product.panels)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, may_wrap = buffers.sizes.workload, self.workload.dtypes.outputs == "int32"
        is_at_risk = work.is_integer_product and greatest(self.workload.depth) > DEEPEST_IN_INT32
        for is_deep in program.cases(is_at_risk and not may_wrap and work.depth > DEEPEST_IN_INT32):
            if is_deep:
                self._emit_in_int64(program, buffers)
            else:
                self._emit_panels(program, buffers, knobs)

    def _emit_in_int64(self, program: Program, buffers: Buffers) -> None:
        """Slow, and only for the rare run whose open depth could overflow the sums."""
        work, (lefts, rights, left_zero, right_zero) = buffers.sizes.workload, buffers.inputs

        def centred(memory: Memory, at: Index, zero: Memory, lanes: int) -> Expr:
            return cast("int32", memory.load(at, lanes)) - splat(cast("int32", zero.load(0)), lanes)

        with program.loop("row", work.batch * work.rows, parallel=True) as row:
            first = program.let(divided(row, work.rows)[0] * work.depth * work.columns)
            for column, lanes in program.pieces("vector", work.columns, self.target.lanes):
                total = Register(program, splat(0, lanes, "int64"))
                with program.loop("step", work.depth) as step:
                    left = splat(centred(lefts, row * work.depth + step, left_zero, 1), lanes)
                    right = centred(rights, first + step * work.columns + column, right_zero, lanes)
                    total.set(total.get() + cast("int64", left * right))
                buffers.output.store(row, column, total.get())

    def _emit_panels(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work = buffers.sizes.workload
        product = self._product(work, knobs)
        lefts, rights = buffers.inputs[:2]
        lefts = self.as_left(program, lefts, work.batch * work.rows, work.depth)

        def left(item: Index) -> Left:
            return Left(lefts, lambda row: (item * work.rows + row) * work.depth, [(work.depth, 1)])

        totals = None
        if work.is_integer_product:
            totals = zero_points.row_sums(program, product, left, work.batch, work.rows)
        with program.loop("job", work.batch * product.panels, parallel=True) as job:
            item, panel = map(program.let, divided(job, product.panels))
            first_row, first_column = item * work.rows, panel * product.panel_columns
            for columns in program.lengths(panel, work.columns, product.panel_columns):
                at = item * work.depth * work.columns + first_column
                right = product.layout.pack_panel(
                    program, rights, at, columns, self.microkernel.right
                )
                correction = None
                if totals:
                    correction = zero_points.of_panel(
                        program, buffers, product, right, totals, first_row
                    )
                GemmLoops(program, product, correction).multiply_block(
                    left(item),
                    0,
                    right,
                    lambda row, column, sums: buffers.output.store(
                        first_row + row, first_column + column, sums
                    ),
                )

    def _product(self, work: MatMul, knobs: Knobs) -> Gemm:
        """Of one block, so that a panel is packed once."""
        knobs = {name: value for name, value in knobs.items() if name != "block"}
        return Gemm(work.rows, work.depth, work.columns, knobs, self.microkernel, self.target)
