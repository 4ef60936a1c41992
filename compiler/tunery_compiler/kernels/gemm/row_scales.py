"""A product of floats on integer instructions. Each left row gets bytes with a scale of its own.

x = step * (bytes - zero),  so  sum(x * w) = step * (sum(bytes * w) - zero * sum(w))
"""

import functools
import operator

from tvm import tirx

from tunery_compiler.kernels.gemm import zero_points
from tunery_compiler.kernels.gemm.loops import Correction
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    cast,
    lanes_of,
    spans,
    splat,
)
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads.rounding import LEAST_STEP, ROW_STEPS

_UNROLL = 4


class ScaledRows:
    """Making one writes the code that quantises the rows."""

    def __init__(self, program: Program, buffers: Buffers, product: Gemm) -> None:
        self._program, self._buffers, self._product = program, buffers, product
        self.bytes = program.scratch("left", product.rows * product.depth, product.microkernel.left)
        self._steps = program.scratch("steps", product.rows)
        self._zeros = program.scratch("zeros", product.rows, "int32")
        with program.loop("row", product.rows, parallel=True) as row:
            self._quantise(row)

    @property
    def correction(self) -> Correction:
        def finish(row: Index, column: Index, sums: Expr) -> Expr:
            lanes, (weights,) = lanes_of(sums), self._buffers.constants
            totals = zero_points.table(weights, self._product, 1, 0, column, lanes)
            step, zero = (splat(each.load(row), lanes) for each in (self._steps, self._zeros))
            return self._program.let(cast("float32", sums - totals * zero) * step)

        return Correction(lambda _, lanes: splat(0, lanes, "int32"), finish)

    def _quantise(self, row: Index) -> None:
        program, product, (data, balance) = self._program, self._product, self._buffers.inputs
        maths, first = VectorMath(program.let, program.hold), program.let(row * product.depth)
        low, high, total = self._range(data, balance, first)
        step = program.let(tirx.Max((high - low) / float(ROW_STEPS), splat(LEAST_STEP, 1)))
        inverse = program.let(splat(1, 1) / step)
        zero = maths.round((splat(0, 1) - low) * inverse)
        for at, length in program.pieces("vector", product.depth, product.target.lanes):
            value = program.let(data.load(first + at, length) * balance.load(at, length))
            quantised = maths.quantise(value * splat(inverse, length), splat(zero, length))
            self.bytes.store(first + at, converted(self.bytes.dtype, quantised))
        byte = converted(self.bytes.dtype, maths.quantise(zero, splat(0, 1)))
        self._zeros.store(row, cast("int32", byte))
        # A NaN or an infinity spoils its whole row, as it does in float32.
        self._steps.store(row, step + (total - total))

    def _range(self, data: Memory, balance: Memory, first: Index) -> list[Expr]:
        """The ends of the row's range, which holds 0, and a sum that shows if all is finite."""
        program, lanes = self._program, self._product.target.lanes
        ways = (tirx.Min, tirx.Max, operator.add)
        found = [[Register(program, splat(0, lanes)) for _ in range(_UNROLL)] for _ in ways]
        for at, length in program.pieces("vector", self._product.depth, _UNROLL * lanes):
            for place, (offset, count) in enumerate(spans(length, lanes)):
                values = data.load(first + at + offset, count) * balance.load(at + offset, count)
                values = program.let(resized(values, lanes))
                for combine, own in zip(ways, found, strict=True):
                    own[place].set(combine(values, own[place].get()))
        return [
            across_lanes(program, functools.reduce(combine, (each.get() for each in own)), combine)
            for combine, own in zip(ways, found, strict=True)
        ]
