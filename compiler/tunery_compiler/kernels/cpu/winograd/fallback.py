"""Computes outputs of a Winograd convolution again, each from its own window alone.

The transforms mix all the pixels of a patch, so they spread a NaN to outputs that do not read it,
and subtract an infinity from itself.
"""

import contextlib
import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.lines import tap_loop, within
from tunery_compiler.kernels.cpu.winograd.loops import WinogradLoops, taps_of
from tunery_compiler.kernels.cpu.winograd.matrices import Square, Transforms, transforms
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Register,
    as_index,
    ceil_div,
    smaller,
    splat,
)
from tunery_compiler.workloads import Conv
from tunery_compiler.workloads.dims import typical


def plain_filters(weights: Array, lanes: int) -> Array:
    """Vector by vector of filters, and in those channel by channel, with the taps side by side."""
    *window, channels, filters = weights.shape
    padded = np.pad(weights.reshape(-1, filters), [(0, 0), (0, -filters % lanes)])
    return padded.reshape(math.prod(window), channels, -1, lanes).swapaxes(0, 2).ravel()


def plain_taps(
    weights: Memory, at: Index, conv: Conv, column: Index, channel: Index, lanes: int
) -> list[Expr]:
    """Of the `plain_filters` that start `at`, for the vector whose first is `column`."""
    taps = typical(conv.x.kernel) ** 2
    at += (column * conv.channels + channel * lanes) * taps
    return [weights.load(at + tap * lanes, lanes) for tap in range(taps)]


class GuardedLoops(WinogradLoops):
    """In float32. A panel of a block whose results are not all finite is computed again."""

    @abstractmethod
    def _filters(self, start: Index, width: Index, column: Index, channel: Index) -> list[Expr]:
        """A vector for each tap, from the panel that has `width` columns from `start` on."""

    @property
    def _transforms(self) -> Transforms:
        return transforms(self._outputs, taps_of(self._conv))

    def _load(self, at: Index, lanes: int) -> Expr:
        return self._buffers.inputs[0].load(at, lanes)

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
        program, conv, size, lanes = self._program, self._conv, self._outputs, self._lanes
        product = self._product
        start = program.let(panel * product.panel_columns)
        width = program.let(
            smaller(product.layout.padded(conv.filters) - start, product.panel_columns)
        )
        with program.loop("vector", ceil_div(width, lanes)) as vector:
            filters = program.scratch("filters", conv.x.kernel**2 * conv.channels * lanes)
            with program.loop("channel", conv.channels) as channel:
                for tap, each in enumerate(self._filters(start, width, vector * lanes, channel)):
                    filters.store((tap * conv.channels + channel) * lanes, each)
            with program.loop("pixel", count * size * size) as pixel:
                item, top, left = self._corner(first + pixel // (size * size))
                y, x = program.let(top + pixel // size % size), program.let(left + pixel % size)
                with program.when(tirx.all(y < conv.y.outputs, x < conv.x.outputs)):
                    result, number = self._window(filters, item, y, x), start // lanes + vector
                    row = (item * conv.y.outputs + y) * conv.x.outputs + x
                    for length in program.lengths(as_index(number), conv.filters, lanes):
                        self._output.store(row, number * lanes, resized(result, length))

    def _window(self, filters: Memory, item: Index, y: Index, x: Index) -> Expr:
        program, conv, lanes = self._program, self._conv, self._lanes
        kernel, plane = conv.x.kernel, conv.y.size * conv.x.size
        pixel_stride, channel_stride = (1, plane) if conv.planar_input else (conv.channels, 1)
        # A sum for each column of the window, so that none waits for itself.
        totals = [Register(program, splat(0, lanes)) for _ in range(kernel)]
        left = x * conv.x.stride - conv.x.before
        columns = [within(program, left + n, conv.x.size) for n in range(kernel)]
        with tap_loop(program, conv.y, y) as (down, row):
            line = program.let(item * plane * conv.channels + row * conv.x.size * pixel_stride)
            with program.loop("channel", conv.channels) as channel:
                for across, (inside, column) in enumerate(columns):
                    at = line + column * pixel_stride + channel * channel_stride
                    value = tirx.Select(inside, self._buffers.inputs[0].load(at), splat(0, 1))
                    at = ((down * kernel + across) * conv.channels + channel) * lanes
                    total = totals[across]
                    total.set(splat(value, lanes) * filters.load(at, lanes) + total.get())
        return program.let(functools.reduce(operator.add, (total.get() for total in totals)))
