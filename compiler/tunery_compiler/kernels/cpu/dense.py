"""A matrix times constant weights."""

import functools
from collections.abc import Iterable

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels import gemm
from tunery_compiler.kernels.template import Buffers, Knobs, ProgramTemplate
from tunery_compiler.tir.program import Index, Program
from tunery_compiler.workloads import Dense, Workload

_SHORTEST_SLICE = 192
_SLICE_SIZES = (384, 768)


class DenseTemplate(ProgramTemplate[Dense]):
    name = "dense"
    version = 2

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Dense)

    def space(self) -> Iterable[Knobs]:
        dense = self.workload
        for knobs in gemm.space(dense.rows, dense.columns, self.target):
            panel_bytes = 4 * dense.depth * knobs["vectors"] * self.target.lanes
            crowds_cache = dense.rows > knobs["rows"] and panel_bytes > self._panel_room
            for slices in self._slice_counts if crowds_cache else [1]:
                yield knobs | {"slices": slices}

    def estimate(self, knobs: Knobs) -> float:
        dense, product, slices = self.workload, self._product(knobs), knobs["slices"]
        revisits = (slices - 1) * 4 * dense.rows * dense.columns / gemm.L3_BYTES_PER_CYCLE
        cycles = slices * product.cycles(product.depth) + revisits
        if (
            4 * product.depth * product.panel_columns > self._panel_room
            and dense.rows > knobs["rows"]
        ):
            cycles *= 1.05
        return product.on_threads(cycles)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        product = self._product(knobs)
        return np.concatenate([product.pack(part) for part in np.split(weights, knobs["slices"])])

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        (matrix,), (weights,), product = buffers.inputs, buffers.constants, self._product(knobs)

        def left(part: Index) -> gemm.Left:
            first = part * product.depth
            return gemm.Left(
                matrix, lambda row: row * self.workload.depth + first, [(product.depth, 1)]
            )

        product.emit(program, weights, left, buffers.output, slices=knobs["slices"])

    @property
    def _panel_room(self) -> float:
        """In bytes. The cache also holds the next panel, and rows of the left side."""
        return self.target.hardware.l2_bytes / 4

    @functools.cached_property
    def _slice_counts(self) -> list[int]:
        """A long depth is cut up, so that a panel and its rows stay in the cache."""
        depth = self.workload.depth
        divisors = [count for count in range(1, depth // _SHORTEST_SLICE + 1) if depth % count == 0]
        nearest = {
            min(divisors, key=lambda n: abs(depth / n - size), default=1) for size in _SLICE_SIZES
        }
        return sorted({1} | nearest)

    def _product(self, knobs: Knobs) -> gemm.Gemm:
        dense = self.workload
        depth = dense.depth // knobs["slices"]
        return gemm.Gemm(dense.rows, depth, dense.columns, knobs, self.target)
