"""A matrix times constant weights."""

import functools

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import Left
from tunery_compiler.kernels.gemm.row_scales import ScaledRows
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.kernels.gemm.tiling import PREFETCH, UNROLL, Gemm, Tilings
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import Index, Program
from tunery_compiler.workloads import Dense, Workload

_SHORTEST_SLICE = 192
_SLICE_SIZES = (384, 768)
_CYCLES_TO_ROUND = {"bfloat16": 4, "rows": 8}  # One vector of the input.


class DenseTemplate(GemmTemplate[Dense]):
    name = "dense"
    version = 2

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Dense)

    def space(self) -> Space:
        tilings = Tilings(self.workload.rows, self.workload.columns, self.microkernel, self.target)

        def slices(knobs: Knobs) -> list[int]:
            is_crowded = self.crowds_cache(self.workload.rows, self.workload.depth, knobs)
            return self._slice_counts if is_crowded else [1]

        slicing = Knob("slices", slices, given=["rows", "vectors"])
        return Grid(*tilings.tile(), tilings.block(), PREFETCH, UNROLL, slicing)

    def estimate(self, knobs: Knobs) -> float:
        dense, slices = self.workload, knobs["slices"]
        product = self._product(dense.rows, knobs)
        cycles = self.with_slices(slices * costs.cycles(product, product.depth), product)
        if dense.rounds:
            vectors = product.rows * dense.depth / self.target.lanes
            cycles += _CYCLES_TO_ROUND[dense.rounds] * vectors
        return costs.on_threads(product, cycles)

    def works_in_place(self, knobs: Knobs) -> bool:
        return knobs["slices"] == 1

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        product = self._product(self.workload.rows, knobs)
        return self.packed(product, np.split(weights, knobs["slices"]))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        product = self._product(buffers.sizes.workload.rows, knobs)
        if self.workload.rounds == "rows":
            rows = ScaledRows(program, buffers, product)
            matrix, correction = rows.bytes, rows.correction
        else:
            matrix = self.as_left(program, buffers.inputs[0], product.rows, self.workload.depth)
            correction = None

        def left(part: Index) -> Left:
            first = part * product.depth
            return Left(matrix, lambda row: row * self.workload.depth + first, [(product.depth, 1)])

        self.multiply(
            program, buffers, product, left, slices=knobs["slices"], correction=correction
        )

    @functools.cached_property
    def _slice_counts(self) -> list[int]:
        """A long depth is cut up, so that a panel and its rows stay in the cache."""
        if not self.sums_in_output:
            return [1]
        depth = self.workload.depth
        divisors = [count for count in range(1, depth // _SHORTEST_SLICE + 1) if depth % count == 0]
        nearest = {
            min(divisors, key=lambda n: abs(depth / n - size), default=1) for size in _SLICE_SIZES
        }
        return sorted({1} | nearest)

    def _product(self, rows: Index, knobs: Knobs) -> Gemm:
        dense = self.workload
        depth = dense.depth // knobs["slices"]
        sizes = rows, depth, dense.columns
        return Gemm(*sizes, knobs, self.microkernel, self.target, takes_steps=dense.takes_steps)
