"""Winograd on bytes. The weights are stored narrow, and are transformed in each run.

In int16, with sums that wrap in int32, it gives a whole multiple of each result, modulo 2**32. The
multiple's odd factor has an inverse, and its powers of two leave 30 bits for the result, or 26 in
the largest patches. So it is exact wherever the result fits those.
"""

import functools

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.winograd.loops import WinogradLoops
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
    OUTPUT_SIZES,
    Square,
    Transforms,
    on_both_axes,
    whole_transforms,
)
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro import microkernel_of
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.tir.program import CACHE_LINE, Expr, Index, Memory, cast, lanes_of, splat
from tunery_compiler.workloads.dtypes import BYTE
from tunery_compiler.workloads.small_weights import have_small_sums

_LARGEST_WEIGHTS = {"int8": 128, "int16": 255}
_CYCLES_PER_VECTOR = 4  # Of transformed weights.


class _Loops(WinogradLoops):
    def prepare(self) -> None:
        program, product = self._program, self._product
        self._zero = program.let(self._widened(self._buffers.inputs[1].load(0)))
        self._panel_size = self._positions * self._stride(product.panel_columns)
        self._all: Memory | None = None
        if self._shares_blocks:  # With one block, each panel is transformed just before its use.
            self._all = self._scratch(product.panels)
            with program.loop("panel", product.panels, parallel=True) as panel:
                for columns in program.lengths(panel, product.columns, product.panel_columns):
                    self._transform(panel, Panel(self._all, panel * self._panel_size, columns))

    @property
    def _transforms(self) -> Transforms:
        return whole_transforms(self._outputs, _LARGEST_WEIGHTS[self._conv.dtypes.constants])

    def _load(self, at: Index, lanes: int) -> Expr:
        return self._widened(self._buffers.inputs[0].load(at, lanes)) - splat(self._zero, lanes)

    def _multiply(
        self, inputs: Memory, block: Index, panel: Index, columns: int, sums: Memory
    ) -> None:
        if self._all:
            weights = Panel(self._all, panel * self._panel_size, columns)
        else:
            self._transform(panel, weights := Panel(self._scratch(1), 0, columns))
        self._multiply_by(inputs, block, weights, self._stride(columns), sums)

    def _results(self, pixels: Square, channel: Index) -> Square:
        lanes = lanes_of(pixels[0][0])
        bias = self._program.let(self._buffers.inputs[2].load(channel, lanes))
        return [[self._whole(value) + bias for value in row] for row in pixels]

    def _whole(self, value: Expr) -> Expr:
        multiple = self._transforms.multiple**2
        twos = multiple & -multiple
        inverse = int(np.uint32(pow(multiple // twos, -1, 2**32)).view(np.int32))
        return value * inverse >> twos.bit_length() - 1

    def _widened(self, values: Expr) -> Expr:
        return cast(self._product.microkernel.left, values)

    def _stride(self, columns: int) -> Index:
        """The extra line keeps a filter's positions out of a single cache set."""
        layout = self._product.layout
        return layout.depth * layout.padded(columns) + 2 * CACHE_LINE

    def _scratch(self, panels: int) -> Memory:
        dtype = self._product.microkernel.right
        return self._program.scratch("filters", panels * self._panel_size, dtype)

    def _transform(self, panel: Index, into: Panel) -> None:
        program, layout, (packed,) = self._program, self._product.layout, self._buffers.constants
        vector = self._lanes * self._product.microkernel.depth_step
        is_shifted = self._conv.dtypes.constants == "int16"
        taps = KERNEL * KERNEL + is_shifted
        with program.loop("vector", layout.depth * layout.padded(into.columns) // vector) as n:
            at = program.let((panel * layout.panel_columns * layout.depth + n * vector) * taps)
            loads = (packed.load(at + tap * vector, vector) for tap in range(taps))
            values = list(map(self._widened, loads))
            if is_shifted:
                values = [value - values[-1] for value in values[:-1]]
            square = [values[row * KERNEL : (row + 1) * KERNEL] for row in range(KERNEL)]
            rows = on_both_axes(program, self._transforms.weights, square)
            for position, value in enumerate(value for row in rows for value in row):
                place = into.at + position * self._stride(into.columns) + n * vector
                into.memory.store(place, value)


class IntegerWinogradTemplate(WinogradTemplate):
    name = "integer_winograd"
    version = 1
    input_types = (BYTE,)
    loops = _Loops

    @property
    def output_sizes(self) -> list[int]:
        largest = _LARGEST_WEIGHTS[self.workload.dtypes.constants]
        most = 255 * largest * KERNEL * KERNEL * self.workload.channels
        multiples = {size: whole_transforms(size, largest).multiple ** 2 for size in OUTPUT_SIZES}
        fitting = [size for size, each in multiples.items() if most * (each & -each) < 2**31]
        return list(OUTPUT_SIZES) if self.workload.small_sums else fitting

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        return microkernel_of("int16", "int16", self.target)

    @property
    def cpu_features(self) -> tuple[str, ...]:
        return self.microkernel.features

    def cycles(self, product: Gemm, side: int) -> float:
        vectors = side**2 * product.layout.size / (product.lanes * self.microkernel.depth_step)
        return super().cycles(product, side) + _CYCLES_PER_VECTOR * vectors

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        """As the panels of one position, with all the taps of each vector side by side.

        Weights of int16 are shifted into int8, and their shifts follow like one more tap.
        """
        if self.workload.small_sums and not have_small_sums(weights):
            raise ValueError("The sums of these weights could overflow.")
        product = self.product(knobs)
        matrices = weights.reshape(-1, *weights.shape[2:])
        if weights.dtype == np.int16:
            shifts = np.broadcast_to(127 - matrices.max((0, 1), initial=0), (1, *weights.shape[2:]))
            matrices = np.concatenate([matrices + shifts, shifts]).astype(np.int8)
        taps = [product.layout.pack(matrix) for matrix in matrices]
        vector = product.lanes * self.microkernel.depth_step
        return np.reshape(taps, (len(taps), -1, vector)).swapaxes(0, 1)
