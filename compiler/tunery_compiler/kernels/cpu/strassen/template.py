"""The knobs, the estimate and the packed weights of Strassen's algorithm."""

import functools
from dataclasses import replace

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import L2_BYTES_PER_CYCLE
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.cpu.strassen.balancing import balanced, difference
from tunery_compiler.kernels.cpu.strassen.loops import PRODUCTS, StrassenLoops
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.tiling import Gemm, Tilings
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Program,
    ceil_div,
)
from tunery_compiler.workloads import Dense, Workload
from tunery_compiler.workloads.dims import typical

_FEWEST_ROWS, _LEAST_SIDE = 96, 256  # Below these, the additions cost more than they save.
_SLICE_SIZES, _BLOCK_PAIRS, _GROUPS = (384, 768, 1536), (112, 224), (1, 2, 3, 4)
_FIXED = {"prefetch": 1, "unroll": 4}


class StrassenTemplate(ProgramTemplate[Dense]):
    """Weights that it cannot balance are stored as they are, for the loops of `dense`."""

    name = "strassen"
    version = 1
    needs_trial = True  # Its weights are 1.75 times as large, which only a measured gain repays.

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return (
            isinstance(workload, Dense)
            and workload.is_plain
            and typical(workload.rows) >= _FEWEST_ROWS
            and min(workload.depth, workload.columns) >= _LEAST_SIDE
            and workload.depth % (2 * CACHE_LINE) == workload.columns % (4 * CACHE_LINE) == 0
        )

    def space(self) -> Space:
        dense, lanes = self.workload, self.target.lanes
        rows, vectors = Tilings(self._pairs, dense.columns // 2, FLOAT32, self.target).tile()

        def panels(knobs: Knobs) -> float:
            return dense.columns / (2 * knobs["vectors"] * lanes)

        def groups(knobs: Knobs) -> list[int]:
            return [size for size in _GROUPS if panels(knobs) % size == 0]

        def blocks(knobs: Knobs) -> list[int]:
            tiles = ceil_div(self._pairs, knobs["rows"])
            return sorted({ceil_div(tiles, ceil_div(self._pairs, size)) for size in _BLOCK_PAIRS})

        counts = [
            n for n in range(1, dense.depth // lanes) if dense.depth % (2 * CACHE_LINE * n) == 0
        ]
        slices = {min(counts, key=lambda n: abs(dense.depth / n - size)) for size in _SLICE_SIZES}
        return Grid(
            rows,
            vectors,
            Knob("group", groups, ["vectors"]),
            Knob("block", blocks, ["rows"]),
            Knob("slices", sorted(slices)),
        )

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])

    def estimate(self, knobs: Knobs) -> float:
        product, threads = self._product(knobs), self.target.concurrency
        # A vector of sums is stored and loaded, and a left one also read for each group.
        groups = product.panels // knobs["group"]
        moved = 4 * PRODUCTS * product.rows * (2 * product.columns + 2 * product.depth)
        if self.target.outgrows_cache(2 * PRODUCTS * product.block_rows * product.depth):
            moved += PRODUCTS * product.rows * product.depth * groups
        cycles = PRODUCTS * costs.cycles(product, product.depth) + moved / L2_BYTES_PER_CYCLE / 2
        jobs = product.blocks if product.blocks % threads == 0 else groups
        return self.on_threads(knobs["slices"] * cycles, jobs)

    def works_in_place(self, knobs: Knobs) -> bool:
        return knobs["slices"] == 1

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        dense, product = self.workload, self._product(knobs)
        packed = np.zeros(
            CACHE_LINE + dense.depth + dense.columns + PRODUCTS * weights.size // 4, np.float32
        )
        if (found := balanced(weights)) is None:
            parts = [self._plain.pack(weights, self._plain_knobs(knobs))]
        else:
            packed[0], (weights, by_row, by_column) = 1, found
            shape = knobs["slices"], 2, product.depth, -1, knobs["group"], 2, product.panel_columns
            (a, b), (c, d) = weights.reshape(shape).transpose(1, 5, 0, 3, 4, 2, 6)
            sides = a + d, a, difference(b, d), difference(c, a), d, a + b, c + d
            parts = [by_row, by_column, np.stack(sides, axis=2)]
        values = np.concatenate(parts, axis=None)
        packed[CACHE_LINE : CACHE_LINE + values.size] = values
        return packed

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        (constants,) = buffers.constants
        # A trial fills the weights with a small positive number, and so times this branch too.
        for is_balanced in program.cases(constants.load(0) > 0.0):
            if is_balanced:
                StrassenLoops(program, buffers, self._product(knobs)).emit()
            else:
                plain = replace(buffers, constants=(constants.after(CACHE_LINE),))
                self._plain.emit(program, plain, self._plain_knobs(knobs))

    @property
    def _pairs(self) -> int:
        return int(ceil_div(self.workload.rows, 2))

    @functools.cached_property
    def _plain(self) -> DenseTemplate:
        return DenseTemplate(self.workload, self.target)

    def _plain_knobs(self, knobs: Knobs) -> Knobs:
        return knobs | _FIXED | {"block": 2 * knobs["block"]}

    def _product(self, knobs: Knobs) -> Gemm:
        depth, columns = self.workload.depth // knobs["slices"] // 2, self.workload.columns // 2
        return Gemm(self._pairs, depth, columns, knobs | _FIXED, FLOAT32, self.target)
