"""The order in which a product's right side lies in memory."""

from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array
from tunery_compiler.tir.lanes import interleaved
from tunery_compiler.tir.program import Index, Memory, Program, ceil_div, spans, splat


@dataclass
class Panel:
    memory: Memory
    at: Index
    columns: int


class PackedLayout:
    """Panel after panel, each step by step, with zeros up to a whole vector and a whole step.

    The depth comes in `runs`, such as a convolution's taps. No step reaches across two of them.
    """

    def __init__(
        self, depth: int, columns: int, vectors: int, lanes: int, depth_step: int, runs: int
    ) -> None:
        self._columns, self._lanes, self._step = columns, lanes, depth_step
        self._run = depth // runs
        self.steps = runs * ceil_div(self._run, depth_step)
        self.depth = self.steps * depth_step
        self.panel_columns = vectors * lanes
        self.panels = ceil_div(columns, self.panel_columns)
        self.size = self.depth * self.padded(columns)

    def padded(self, columns: int) -> int:
        return ceil_div(columns, self._lanes) * self._lanes

    def pack(self, matrix: Array) -> Array:
        """When the model is built."""
        width = self.padded(self._columns)
        zeros = [(0, 0), (0, -self._run % self._step), (0, width - self._columns)]
        runs = np.pad(matrix.reshape(-1, self._run, self._columns), zeros)
        steps = runs.reshape(-1, self._step, width).swapaxes(1, 2)
        starts = range(0, self._columns, self.panel_columns)
        return np.concatenate([steps[:, at : at + self.panel_columns].ravel() for at in starts])

    def pack_panel(self, program: Program, matrix: Memory, at: Index, columns: int) -> Panel:
        """At run time, for a depth of one run. `at` is where the panel's first column starts."""
        lanes, width = self._lanes, self.padded(columns)
        packed = program.scratch("panel", self.depth * width, matrix.dtype)
        for first, count in program.pieces("step", self._run, self._step):
            if columns < width:  # Leftover memory may hold subnormal numbers, which are slow.
                last = (first + self._step) * width - lanes * self._step
                packed.store(last, splat(0, lanes * self._step, matrix.dtype))
            for column, length in spans(columns, lanes):
                rows = [
                    matrix.load(at + (first + row) * self._columns + column, length)
                    for row in range(count)
                ]
                zeros = [splat(0, length, matrix.dtype)] * (self._step - count)
                packed.store(first * width + column * self._step, interleaved(rows + zeros))
        return Panel(packed, 0, columns)
