"""Winograd in float32. The weights are stored transformed."""

import contextlib
import math
import operator
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.winograd.fallback import Fallback, packed_signs
from tunery_compiler.kernels.cpu.winograd.loops import WinogradLoops
from tunery_compiler.kernels.cpu.winograd.matrices import (
    KERNEL,
    Square,
    Transforms,
    transforms,
)
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Register,
    as_index,
    ceil_div,
    splat,
)


class _Loops(WinogradLoops):
    @property
    def _transforms(self) -> Transforms:
        return transforms(self._outputs)

    def _load(self, at: Index, lanes: int) -> Expr:
        return self._buffers.inputs[0].load(at, lanes)

    def _weights(self, panel: Index, columns: int) -> tuple[Panel, Index]:
        product, (weights,) = self._product, self._buffers.constants
        at = panel * product.panel_columns * self._positions * product.depth
        return Panel(weights, at, columns), product.depth * product.layout.padded(columns)

    def _results(self, pixels: Square, channel: Index) -> Square:
        # Every position of a patch goes into one of its corners.
        corners = pixels[0][0] + pixels[0][-1] + (pixels[-1][0] + pixels[-1][-1])
        self._check.set(self._check.get() + resized(corners, self._lanes))
        return pixels

    @contextlib.contextmanager
    def _guarded(self, patches: tuple[Index, Index], panel: Index) -> Iterator[None]:
        self._check = Register(self._program, splat(0, self._lanes))
        yield
        total = across_lanes(self._program, self._check.get(), operator.add)
        with self._program.when(tirx.Not(tirx.abs(total) < math.inf)):
            self._recompute(*patches, panel)

    def _recompute(self, first: Index, count: Index, panel: Index) -> None:
        program, conv, size, buffers = self._program, self._conv, self._outputs, self._buffers
        vectors = self._product.panel_columns // self._lanes
        left_over = as_index(ceil_div(conv.filters, self._lanes) - panel * vectors)
        with program.loop("vector", tirx.min(left_over, vectors)) as vector:
            fallback = Fallback(program, conv, self._lanes, panel * vectors + vector)
            fallback.unpack(buffers.constants[0], self._product, size)
            with program.loop("pixel", count * size * size) as pixel:
                item, top, left = self._corner(first + pixel // (size * size))
                y, x = program.let(top + pixel // size % size), program.let(left + pixel % size)
                with program.when(tirx.all(y < conv.y.outputs, x < conv.x.outputs)):
                    fallback.store(buffers.inputs[0], buffers.output, item, y, x)


class WinogradConvTemplate(WinogradTemplate):
    name = "winograd_conv"
    version = 2
    loops, microkernel = _Loops, FLOAT32

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        matrix = transforms(knobs["outputs"]).weights
        both_axes = np.kron(matrix, matrix).astype(np.float32)
        transformed = both_axes @ weights.reshape(KERNEL * KERNEL, -1)
        product = self.product(knobs)
        panels = product.layout.pack(transformed.reshape(-1, self.workload.filters))
        return np.concatenate([panels, packed_signs(weights, product)])
