"""Winograd in float32, for 3x3 convolutions of stride 1. The weights are stored transformed.

The fallback recovers the filters from their transforms, which saves storing them twice. That rounds
them, so their signs are stored: those say what an infinity gives.
"""

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.winograd.fallback import GuardedLoops
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
    OUTPUT_SIZES,
    on_both_axes,
    transforms,
)
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.tir.program import Expr, Index, Memory, cast, lanes_of, splat

_TAPS = KERNEL * KERNEL
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


class _Loops(GuardedLoops):
    def _multiply(
        self, inputs: Memory, block: Index, panel: Index, columns: int, sums: Memory
    ) -> None:
        product, (weights,) = self._product, self._buffers.constants
        at = panel * product.panel_columns * self._positions * product.depth
        stride = product.depth * product.layout.padded(columns)
        self._multiply_by(inputs, block, Panel(weights, at, columns), stride, sums)

    def _filters(self, start: Index, width: Index, column: Index, channel: Index) -> list[Expr]:
        program, lanes, side, depth = self._program, self._lanes, self._side, self._conv.channels
        (weights,), at = self._buffers.constants, program.let(channel * width + column)
        square = [
            [
                weights.load(at + (start * side**2 + (y * side + x) * width) * depth, lanes)
                for x in range(side)
            ]
            for y in range(side)
        ]
        signs = weights.load(at + side**2 * self._product.layout.size + start * depth, lanes)
        bits = program.let(tirx.reinterpret(f"int32x{lanes}", signs))
        rows = on_both_axes(program, self._transforms.recovery, square)
        return [
            tirx.Max(splat(_SMALLEST_NORMAL, lanes), tirx.abs(weight)) * _sign(bits, tap)
            for tap, weight in enumerate(weight for row in rows for weight in row)
        ]


def _sign(bits: Expr, tap: int) -> Expr:
    lanes = lanes_of(bits)
    shift, mask = (tirx.Broadcast(number, lanes) for number in (2 * tap, 3))
    return cast("float32", tirx.bitwise_and(bits >> shift, mask)) - 1.0


class WinogradConvTemplate(WinogradTemplate):
    name = "winograd_conv"
    version = 2
    loops, microkernel = _Loops, FLOAT32
    output_sizes = OUTPUT_SIZES

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        """The transforms, and then a number for each channel and filter.

        Two of that number's low bits hold each tap's sign, plus 1.
        """
        matrix, layout = transforms(knobs["outputs"]).weights, self.product(knobs).layout
        taps, places = weights.reshape(_TAPS, -1), 4 ** np.arange(_TAPS, dtype=np.float32)
        transformed = np.kron(matrix, matrix).astype(np.float32) @ taps
        signs = places @ np.sign(taps) + (places.sum() + 2**23)
        matrices = (each.reshape(-1, self.workload.filters) for each in (transformed, signs))
        return np.concatenate(list(map(layout.pack, matrices)))
