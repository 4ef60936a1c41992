"""The base of the templates that are one product, of whatever types have a microkernel."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import L3_BYTES_PER_CYCLE
from tunery_compiler.kernels.gemm import large_weights, zero_points
from tunery_compiler.kernels.gemm.loops import Correction, GemmLoops, Left
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile, Work
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Index, Memory, Program, itemsize
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.dims import Dim, greatest, typical
from tunery_compiler.workloads.small_weights import are_small


class GemmTemplate(ProgramTemplate[Work]):
    @classmethod
    def takes_types(cls, workload: Workload, target: Target) -> bool:
        return microkernel_for(workload, target) is not None

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        found = microkernel_for(self.workload, self.target)
        assert found is not None
        return found

    @property
    def cpu_features(self) -> tuple[str, ...]:
        return self.microkernel.features

    @property
    def _has_extra_steps(self) -> bool:
        return self.workload.few_large_weights and self.microkernel.needs_small_weights

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])

    @property
    def sums_in_output(self) -> bool:
        """Whether slices of the depth can add up there, with no rounding and no bias in each."""
        work = self.workload
        return work.dtypes.outputs == self.microkernel.sums and not work.multiplies_integers

    def crowds_cache(self, rows: Dim, depth: int, knobs: Knobs) -> bool:
        """Whether a panel does. The cache also holds the next one, and rows of the left side."""
        return greatest(rows) > knobs["rows"] and self._share_of_cache(depth, knobs) > 0.25

    def _share_of_cache(self, depth: int, knobs: Knobs) -> float:
        columns = knobs["vectors"] * self.microkernel.lanes_on(self.target)
        return itemsize(self.microkernel.right) * depth * columns / self.target.hardware.l2_bytes

    def with_slices(self, cycles: float, product: Gemm) -> float:
        """An estimate, with what a slice of the `product`'s depth costs, or a crowded cache."""
        knobs, (output,) = product.knobs, self.workload.signature.outputs
        cycles += (
            (knobs["slices"] - 1) * output.itemsize * typical(output.size) / L3_BYTES_PER_CYCLE
        )
        if not self.crowds_cache(product.rows, product.depth, knobs):
            return cycles
        return cycles * (1.05 if self._share_of_cache(product.depth, knobs) < 0.5 else 1.25)

    def packed(self, product: Gemm, matrices: Sequence[Array]) -> Array:
        """The weights of each group or slice."""
        if self._has_extra_steps:
            return large_weights.pack(product, *matrices)
        if self.microkernel.needs_small_weights and not all(map(are_small, matrices)):
            raise ValueError(f"These weights would saturate {self.microkernel.name}.")
        if self.workload.multiplies_integers:
            return zero_points.pack(product, matrices)
        stored = (matrix.view(self.microkernel.right) for matrix in matrices)
        return np.concatenate([product.layout.pack(matrix) for matrix in stored])

    def as_left(self, program: Program, matrix: Memory, rows: Index, depth: Index) -> Memory:
        """A copy, if the microkernel takes another type."""
        if (dtype := self.microkernel.left) == matrix.dtype:
            return matrix
        copy, lanes = program.scratch("left", rows * depth, dtype), self.target.lanes
        with program.loop("row", rows, parallel=True) as row:
            for start, length in program.pieces("vector", depth, 4 * lanes, then=lanes):
                at = row * depth + start
                copy.store(at, converted(dtype, matrix.load(at, length)))
        return copy

    def multiply(
        self,
        program: Program,
        buffers: Buffers,
        product: Gemm,
        left: Callable[[Index], Left],
        groups: int = 1,
        slices: int = 1,
        correction: Correction | None = None,
    ) -> None:
        """By the packed weights, into the output."""
        if self.workload.is_integer_product:
            is_shifted = self.workload.dtypes.constants == "int16"
            correction = zero_points.of_weights(program, buffers, product, left, groups, is_shifted)
        if correction and self._has_extra_steps:
            steps = large_weights.extra_steps(program, product, buffers.constants[0])
            correction = correction._replace(extra_steps=steps)
        loops = GemmLoops(program, product, correction)
        loops.multiply(buffers.constants[0], left, buffers.output, groups, slices)
