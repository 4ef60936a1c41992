"""Computes outputs of a Winograd convolution again, each from its own window alone.

The transforms mix all the pixels of a patch, so they spread a NaN to outputs that do not read it,
and subtract an infinity from itself. The filters are recovered from their transforms, which saves
storing them twice. That rounds them, so their signs are stored: those say what an infinity gives.
"""

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.lines import tap_loop, within
from tunery_compiler.kernels.cpu.winograd.matrices import KERNEL, on_both_axes, transforms
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.output import Output
from tunery_compiler.tir.lanes import resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    lanes_of,
    splat,
)
from tunery_compiler.workloads import Conv

_TAPS = KERNEL * KERNEL
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def packed_signs(weights: Array, product: Gemm) -> Array:
    """A number for each channel and filter. Two of its low bits hold each tap's sign, plus 1."""
    places = 4 ** np.arange(_TAPS, dtype=np.float32)
    codes = places @ np.sign(weights).reshape(_TAPS, -1) + (places.sum() + 2**23)
    return product.layout.pack(codes.reshape(product.depth, product.columns))


class Fallback:
    """For one vector of filters, whose weights it unpacks into scratch memory."""

    def __init__(self, program: Program, conv: Conv, lanes: int, vector: Index) -> None:
        self._program, self._conv, self._lanes, self._vector = program, conv, lanes, vector
        self._filters = program.scratch("filters", _TAPS * conv.channels * lanes)

    def unpack(self, weights: Memory, product: Gemm, outputs: int) -> None:
        """`weights` are the packed transforms, and then the packed signs."""
        program, lanes, depth = self._program, self._lanes, self._conv.channels
        side, first = outputs + KERNEL - 1, self._vector * lanes
        start = program.let(first // product.panel_columns * product.panel_columns)
        width = tirx.min(
            as_index(product.layout.padded(product.columns) - start), product.panel_columns
        )
        with program.loop("channel", depth) as channel:
            at = program.let(channel * width + first - start)
            square = [
                [
                    weights.load(at + (start * side**2 + (y * side + x) * width) * depth, lanes)
                    for x in range(side)
                ]
                for y in range(side)
            ]
            signs = weights.load(at + side**2 * product.layout.size + start * depth, lanes)
            bits = program.let(tirx.reinterpret(f"int32x{lanes}", signs))
            rows = on_both_axes(program, transforms(outputs).recovery, square)
            for tap, weight in enumerate(weight for row in rows for weight in row):
                size = tirx.Max(splat(_SMALLEST_NORMAL, lanes), tirx.abs(weight))
                self._filters.store((tap * depth + channel) * lanes, size * _sign(bits, tap))

    def store(self, image: Memory, output: Output, item: Index, y: Index, x: Index) -> None:
        program, conv, lanes = self._program, self._conv, self._lanes
        # A sum for each column of the window, so that none waits for itself.
        totals = [Register(program, splat(0, lanes)) for _ in range(KERNEL)]
        columns = [within(program, x + n - conv.x.before, conv.x.size) for n in range(KERNEL)]
        with tap_loop(program, conv.y, y) as (down, row):
            line = program.let((item * conv.y.size + row) * conv.x.size)
            with program.loop("channel", conv.channels) as channel:
                for across, (inside, column) in enumerate(columns):
                    pixel = image.load((line + column) * conv.channels + channel)
                    at = ((down * KERNEL + across) * conv.channels + channel) * lanes
                    value = splat(tirx.Select(inside, pixel, splat(0, 1)), lanes)
                    totals[across].set(value * self._filters.load(at, lanes) + totals[across].get())
        result = program.let(sum((total.get() for total in totals[1:]), totals[0].get()))
        pixel = (item * conv.y.outputs + y) * conv.x.outputs + x
        for length in program.lengths(self._vector, conv.filters, lanes):
            output.store(pixel, self._vector * lanes, resized(result, length))


def _sign(bits: Expr, tap: int) -> Expr:
    lanes = lanes_of(bits)
    shift, mask = (tirx.Broadcast(number, lanes) for number in (2 * tap, 3))
    return cast("float32", tirx.bitwise_and(bits >> shift, mask)) - 1.0
