"""The base of the Winograd templates: their knobs and estimates."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tunery_compiler.kernels.bandwidth import (
    MEMORY_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.cpu.winograd.loops import WinogradLoops, patches_of
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
    OUTPUT_SIZES,
)
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.tiling import PREFETCH, UNROLL, Gemm, Tilings
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.program import (
    Program,
    itemsize,
)
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.dims import Dim, greatest, is_fixed, typical

_FEWEST_CHANNELS = 8  # Below this, the transforms cost more than the products save.
_CACHES_IN_REACH = 2  # Transformed inputs of more than so many L2 caches go to memory and back.


class WinogradTemplate(ProgramTemplate[Conv]):
    loops: type[WinogradLoops]

    @property
    @abstractmethod
    def microkernel(self) -> Microkernel: ...

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        product = self.product(knobs, buffers.sizes.workload)
        self.loops(program, buffers, product, self._shares_blocks(knobs)).emit()

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return (
            isinstance(workload, Conv)
            and workload.groups == 1
            and not workload.planar_input
            and min(workload.channels, workload.filters) >= _FEWEST_CHANNELS
            and all(
                (axis.kernel, axis.stride, axis.dilation) == (KERNEL, 1, 1)
                # A patch reads the nearest pixel in place of padding, so there must be one.
                and (is_fixed(axis.size) or greatest(axis.before + axis.after) < KERNEL)
                for axis in (workload.y, workload.x)
            )
        )

    @property
    def output_sizes(self) -> Sequence[int]:
        return OUTPUT_SIZES

    def space(self) -> Space:
        tilings = Tilings(
            self._patches, self.workload.filters, self.microkernel, self.target, given=["outputs"]
        )
        size = Knob("outputs", self.output_sizes)
        return Grid(size, *tilings.tile(), tilings.block(), PREFETCH, UNROLL)

    def algorithm_of(self, knobs: Knobs) -> str:
        return f"{self.name} {knobs['outputs']}"

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])

    def estimate(self, knobs: Knobs) -> float:
        product = self.product(knobs)
        jobs = product.blocks if product.blocks > 1 else product.panels
        return self.on_threads(self.cycles(product, (knobs["outputs"] + KERNEL - 1) ** 2), jobs)

    def cycles(self, product: Gemm, positions: int) -> float:
        conv, size = self.workload, itemsize(self.microkernel.left)
        inputs = positions * conv.channels * size  # Of one patch, in bytes.
        vectors = product.rows * (inputs / 4 + positions * conv.filters) / self.target.lanes
        row_size = conv.channels + product.panel_columns * 4 // size
        cycles = costs.cycles(product, row_size, positions) + 4 * vectors
        if self.target.outgrows_cache(
            product.block_rows * inputs // size // _CACHES_IN_REACH, size
        ):
            cycles += 2 * product.rows * inputs / MEMORY_BYTES_PER_CYCLE
        return cycles

    @functools.cached_property
    def _counts(self) -> dict[int, Dim]:
        """Arithmetic on open sizes is too slow to repeat in each estimate."""
        return {outputs: patches_of(self.workload, outputs) for outputs in OUTPUT_SIZES}

    def _patches(self, knobs: Knobs) -> Dim:
        return self._counts[knobs["outputs"]]

    def _shares_blocks(self, knobs: Knobs) -> bool:
        """Threads share out the blocks or, if there is typically one, the work inside it."""
        return typical(self._patches(knobs)) > knobs["rows"] * knobs["block"]

    def product(self, knobs: Knobs, in_a_run: Any = None) -> Gemm:
        conv, shares = self.workload, self._shares_blocks(knobs)
        patches = patches_of(in_a_run, knobs["outputs"]) if in_a_run else self._patches(knobs)
        sizes = patches, conv.channels, conv.filters
        return Gemm(*sizes, knobs, self.microkernel, self.target, shares_blocks=shares)
