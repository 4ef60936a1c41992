"""The base of the Winograd templates: their knobs and estimates."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tunery_compiler.kernels.bandwidth import (
    MEMORY_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.cpu.winograd.loops import WinogradLoops, patches_of, taps_of
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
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
_SIDES = range(3, 8)  # Of a patch. Larger ones lose digits, and are no faster.
_CYCLES_PER_VECTOR, _ROOMY_SIDE, _GROWTH = 4, 6, 1.2


def has_patches(conv: Conv) -> bool:
    """Whether some Winograd kernel may suit its window."""
    y, x = conv.y, conv.x
    return (
        conv.groups == 1
        and (y.kernel, y.stride, y.dilation, x.dilation) == (x.kernel, x.stride, 1, 1)
        and 1 < taps_of(conv) < _SIDES[-1]
        and min(x.stride**2 * conv.channels, conv.filters) >= _FEWEST_CHANNELS
        # A patch reads the nearest pixel in place of padding, so there must be one.
        and all(
            is_fixed(a.size) or greatest(a.before + a.after) < greatest(a.kernel) for a in (y, x)
        )
    )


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
            and has_patches(workload)
            and (workload.x.kernel, workload.x.stride, workload.planar_input) == (KERNEL, 1, False)
        )

    @property
    def output_sizes(self) -> Sequence[int]:
        sizes = (side + 1 - taps_of(self.workload) for side in _SIDES)
        return [size for size in sizes if size > 1]

    @property
    def depth(self) -> int:
        """That of the product at each position."""
        return self.workload.channels

    def products(self, side: int) -> float:
        """Of that depth, for each patch."""
        return side**2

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
        side = knobs["outputs"] + taps_of(self.workload) - 1
        jobs = product.blocks if product.blocks > 1 else product.panels
        return self.on_threads(self.cycles(product, side), jobs)

    def cycles(self, product: Gemm, side: int) -> float:
        row_size = self.depth + product.panel_columns * 4 // itemsize(self.microkernel.left)
        products = costs.cycles(product, row_size, self.products(side))
        return products + self.transform_cycles(product, side)

    def transform_cycles(self, product: Gemm, side: int) -> float:
        """Those of the inputs and of the outputs."""
        size, positions = itemsize(self.microkernel.left), side**2
        inputs = positions * self.depth * size  # Of one patch, in bytes.
        vectors = product.rows * (inputs / 4 + positions * product.columns) / self.target.lanes
        # Larger patches take longer for each value, and no longer fit the registers.
        cycles = vectors * _CYCLES_PER_VECTOR * _GROWTH ** max(side - _ROOMY_SIDE, 0)
        if self.target.outgrows_cache(
            product.block_rows * inputs // size // _CACHES_IN_REACH, size
        ):
            cycles += 2 * product.rows * inputs / MEMORY_BYTES_PER_CYCLE
        return cycles

    @functools.cached_property
    def _counts(self) -> dict[int, Dim]:
        """Arithmetic on open sizes is too slow to repeat in each estimate."""
        return {outputs: patches_of(self.workload, outputs) for outputs in self.output_sizes}

    def _patches(self, knobs: Knobs) -> Dim:
        return self._counts[knobs["outputs"]]

    def _shares_blocks(self, knobs: Knobs) -> bool:
        """Threads share out the blocks or, if there is typically one, the work inside it."""
        return typical(self._patches(knobs)) > knobs["rows"] * knobs["block"]

    def product(self, knobs: Knobs, in_a_run: Any = None) -> Gemm:
        conv, shares = self.workload, self._shares_blocks(knobs)
        patches = patches_of(in_a_run, knobs["outputs"]) if in_a_run else self._patches(knobs)
        sizes = patches, self.depth, conv.filters
        return Gemm(*sizes, knobs, self.microkernel, self.target, shares_blocks=shares)
