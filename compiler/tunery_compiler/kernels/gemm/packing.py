"""The order in which a product's right side lies in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.tir.lanes import interleaved
from tunery_compiler.tir.program import (
    Index,
    Memory,
    Program,
    ceil_div,
    equal,
    is_known,
    spans,
    splat,
)


@dataclass
class Panel:
    memory: Memory
    at: Index
    columns: Index  # If only a run shows how many, the panel is as wide as any.
    first: Index = 0  # Its first column.


class PackedLayout:
    """Panel after panel, each step by step, with zeros up to a whole vector and a whole step.

    The depth comes in `runs`, such as a convolution's taps. No step reaches across two of them.
    """

    def __init__(
        self, depth: Index, columns: Index, vectors: int, lanes: int, depth_step: int, runs: int
    ) -> None:
        self._columns, self._lanes, self._step = columns, lanes, depth_step
        self._run = depth // runs
        self.steps = runs * ceil_div(self._run, depth_step)
        self.depth = self.steps * depth_step
        self.panel_columns = vectors * lanes
        self.panels = ceil_div(columns, self.panel_columns)
        self.size = self.depth * self.padded(columns)

    def padded(self, columns: Index) -> Index:
        return ceil_div(columns, self._lanes) * self._lanes

    def width(self, columns: Index) -> int:
        """Of a panel with so many."""
        return int(self.padded(columns) if is_known(columns) else self.panel_columns)

    def pack(self, matrix: Array) -> Array:
        """When the model is built."""
        width = self.padded(self._columns)
        zeros = [(0, 0), (0, -self._run % self._step), (0, width - self._columns)]
        runs = np.pad(matrix.reshape(-1, self._run, self._columns), zeros)
        steps = runs.reshape(-1, self._step, width).swapaxes(1, 2)
        starts = range(0, self._columns, self.panel_columns)
        return np.concatenate([steps[:, at : at + self.panel_columns].ravel() for at in starts])

    def pack_panel(
        self, program: Program, matrix: Memory, at: Index, columns: Index, dtype: str
    ) -> Panel:
        """At run time, for a depth of one run. `at` is where the panel's first column starts."""
        lanes, width = self._lanes, self.width(columns)
        packed = program.scratch("panel", self.depth * width, dtype)

        def copy(first: Index, count: int, vectors: Iterable[tuple[Index, int]]) -> None:
            for column, length in vectors:
                rows = [
                    converted(
                        dtype, matrix.load(at + (first + row) * self._columns + column, length)
                    )
                    for row in range(count)
                ]
                zeros = [splat(0, length, dtype)] * (self._step - count)
                packed.store(first * width + column * self._step, interleaved(rows + zeros))

        def clear(first: Index, column: int) -> None:
            """Leftover memory may hold subnormal numbers, which are slow."""
            zeros = splat(0, lanes * self._step, dtype)
            packed.store(first * width + column * self._step, zeros)

        for _ in program.only_if(columns >= width):
            for first, count in self._steps(program):
                copy(first, count, spans(width, lanes))
        for _ in program.only_if(columns < width):
            for first, count in self._steps(program):
                for column in range(width - lanes if is_known(columns) else 0, width, lanes):
                    clear(first, column)
                copy(first, count, program.unrolled("vector", columns, lanes))
        return Panel(packed, 0, columns)

    def _steps(self, program: Program) -> Iterator[tuple[Index, int]]:
        """Loop along a run, yielding each step's first row and their count."""
        whole = self._run // self._step * self._step
        with program.loop("step", self._run // self._step) as step:
            yield step * self._step, self._step
        for count in range(1, self._step):
            for _ in program.only_if(equal(self._run - whole, count)):
                yield whole, count
