"""A matrix times constant weights."""

from collections.abc import Iterable

from tunery.arrays import Array
from tunery_compiler.kernels import gemm
from tunery_compiler.kernels.program import Program
from tunery_compiler.kernels.template import Arguments, Knobs, Template
from tunery_compiler.kernels.workloads import Dense, Workload


class DenseTemplate(Template[Dense]):
    name = "dense"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Dense)

    def space(self) -> Iterable[Knobs]:
        return gemm.space(self.workload.rows, self.workload.columns, self.target)

    def estimate(self, knobs: Knobs) -> float:
        product = self._product(knobs)
        cycles = product.cycles(self.workload.depth)
        return self.on_threads(cycles, product.blocks * product.panels)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        return self._product(knobs).pack(weights)

    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None:
        matrix, weights = arguments.tensors
        depth = self.workload.depth
        left = gemm.Left(matrix, lambda row: row * depth, [(depth, 1)])
        self._product(knobs).emit(
            program, weights, left=lambda _: left, store=lambda _: arguments.output.store
        )

    def _product(self, knobs: Knobs) -> gemm.Gemm:
        dense = self.workload
        return gemm.Gemm(dense.rows, dense.depth, dense.columns, knobs, self.target)
