"""Winograd in float32 for wide windows, and for strided ones.

Each phase of a stride is a convolution of stride 1 with fewer taps, and they add up in one product.
So a 7x7 window of stride 2 on 3 channels is a 4x4 window on 12. The weights are stored transformed,
and then as they are for the fallback.
"""

import itertools

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.winograd.fallback import GuardedLoops, plain_filters, plain_taps
from tunery_compiler.kernels.cpu.winograd.loops import PHASES, taps_of
from tunery_compiler.kernels.cpu.winograd.matrices import KERNEL, transforms
from tunery_compiler.kernels.cpu.winograd.phases import in_order_of_copy, phases_as_channels
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate, has_patches
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.tir.program import Expr, Index, Memory, Register, as_index, cast, ceil_div
from tunery_compiler.workloads import Conv, Workload

_MOST_COPIED_CHANNELS = 8  # With so few, the phases must lie side by side to fill a vector.
_MARGIN = 1.1  # Its larger weights must earn their memory.


def _is_copied(conv: Conv) -> bool:
    return conv.planar_input or (conv.x.stride > 1 and conv.channels <= _MOST_COPIED_CHANNELS)


def _has_short_phases(conv: Conv) -> bool:
    """Whether some have a tap less. Their filters are 0 at infinity, which saves products."""
    return conv.x.stride == 2 and conv.x.kernel % 2 == 1 and not _is_copied(conv)


def _phases_at(is_last_row: Index, is_last_column: Index) -> tuple[Index, Index]:
    """The first of the `PHASES` that such a position needs, and their count."""
    return is_last_column, (2 - is_last_row) * (2 - is_last_column)


def _depth_of_patch(conv: Conv, side: int) -> int:
    """Through all its positions."""
    return (conv.x.stride * side - _has_short_phases(conv)) ** 2 * conv.channels


class _Loops(GuardedLoops):
    def prepare(self) -> None:
        self._image = self._buffers.inputs[0]
        if _is_copied(self._conv):
            self._image, self._read = phases_as_channels(
                self._program, self._image, self._conv, self._outputs, self._pitch
            )

    @property
    def _pitch(self) -> int:
        whole = ceil_div(self._product.depth, self._lanes) * self._lanes
        return int(whole if _is_copied(self._conv) else self._product.depth)

    def _load(self, at: Index, lanes: int) -> Expr:
        return self._image.load(at, lanes)

    def _multiply(
        self, inputs: Memory, block: Index, panel: Index, columns: int, sums: Memory
    ) -> None:
        program, product, conv, side = self._program, self._product, self._conv, self._side
        (weights,), width = self._buffers.constants, product.layout.padded(columns)
        first = panel * product.panel_columns * _depth_of_patch(conv, side)
        if not _has_short_phases(conv):
            self._multiply_by(
                inputs, block, Panel(weights, first, columns), product.depth * width, sums
            )
            return
        at = Register(program, as_index(first))
        with program.loop("position", self._positions) as position:
            ends = (
                tirx.EQ(each, as_index(side - 1)) for each in (position // side, position % side)
            )
            phase, count = _phases_at(*(program.hold(cast("int64", each)) for each in ends))
            depth = program.hold(count) * conv.channels
            own = Panel(weights, program.let(at.get()), columns)
            at.set(own.at + depth * width)
            self._multiply_at(
                position, product.with_depth(depth), inputs, phase * conv.channels, block, own, sums
            )

    def _filters(self, start: Index, width: Index, column: Index, channel: Index) -> list[Expr]:
        conv, (weights,) = self._conv, self._buffers.constants
        at = _depth_of_patch(conv, self._side) * self._product.layout.padded(conv.filters)
        return plain_taps(weights, at, conv, start + column, channel, self._lanes)


class WideWinogradTemplate(WinogradTemplate):
    name = "wide_winograd"
    version = 1
    loops, microkernel = _Loops, FLOAT32

    @staticmethod
    def accepts(workload: Workload) -> bool:
        if not (isinstance(workload, Conv) and has_patches(workload)):
            return False
        if _is_copied(workload):
            return workload.channels <= _MOST_COPIED_CHANNELS
        return workload.x.stride == 2 or (workload.x.stride == 1 and taps_of(workload) > KERNEL)

    @property
    def depth(self) -> int:
        return self.workload.x.stride**2 * self.workload.channels

    def products(self, side: int) -> float:
        return _depth_of_patch(self.workload, side) / self.depth

    def cycles(self, product: Gemm, side: int) -> float:
        return _MARGIN * super().cycles(product, side)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        conv, taps, stride = self.workload, taps_of(self.workload), self.workload.x.stride
        extra = (0, taps * stride - len(weights))
        padded = np.pad(weights, [extra, extra, (0, 0), (0, 0)])
        phases = PHASES if stride == 2 and not _is_copied(conv) else np.ndindex(stride, stride)
        by_phase = np.stack([padded[y::stride, x::stride] for y, x in phases], axis=2)
        by_phase = in_order_of_copy(
            conv, by_phase.reshape(taps**2, stride, stride, conv.channels, -1)
        )
        matrix = transforms(knobs["outputs"], taps).weights
        transformed = np.kron(matrix, matrix).astype(np.float32) @ by_phase.reshape(taps**2, -1)
        positions = list(transformed.reshape(-1, stride**2, conv.channels, conv.filters))
        if _has_short_phases(conv):
            ends = itertools.product(np.arange(len(matrix)) == len(matrix) - 1, repeat=2)
            needed = (_phases_at(*map(int, each)) for each in ends)
            positions = [
                each[n:][:count] for each, (n, count) in zip(positions, needed, strict=True)
            ]
        rows = np.concatenate(positions).reshape(-1, conv.filters)
        panels = self.product(knobs).with_depth(len(rows)).layout.pack(rows)
        return np.concatenate([panels, plain_filters(weights, self.target.lanes)])
