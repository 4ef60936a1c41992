"""DynamicQuantizeLinear: one pass finds the range, and a second one quantises."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import across_lanes, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    ceil_div,
    reinterpreted,
    spans,
    splat,
)
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads.epilogue import OPERATIONS

_UNROLL = 4
_FEWEST_IN_PARALLEL = 32_768  # Elements. Below it, waking the other threads costs more.
# As int32, the greatest bits are those of the highest number, and as uint32 those of the lowest.
# Unlike a maximum of floats, that keeps a NaN. Each starts from a zero of its own sign.
_ENDS = {"uint32": -0.0, "int32": 0.0}


@dataclass(frozen=True)
class DynamicQuantisation(Routine):
    name = "quantise"

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        size = math.prod(tensors[0].shape)
        is_large = target.concurrency > 1 and size >= _FEWEST_IN_PARALLEL
        for parallel in program.cases(is_large):
            _Passes(program, target.lanes, size, target.concurrency if parallel else 1).emit(
                *tensors
            )


def scale_and_zero(program: Program, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """For bytes that span this range, which must hold 0. Both are floats."""
    maths, span = VectorMath(program.let, program.hold), program.let(high - low)
    step = program.let(maths.where(tirx.EQ(span, 0.0), 1.0, span / 255.0))
    return step, OPERATIONS["round"](maths, (splat(0, 1) - low) / step, splat(0, 1), splat(255, 1))


@dataclass
class _Passes:
    program: Program
    lanes: int
    size: Index
    jobs: int

    def emit(self, data: Memory, result: Memory, scale: Memory, zero: Memory) -> None:
        program = self.program
        maths = VectorMath(program.let, program.hold)
        step, offset = scale_and_zero(program, *self._range(data))
        scale.store(0, step)
        zero.store(0, cast("uint8", offset))
        settings = step, splat(0, 1) - offset, splat(255, 1) - offset, offset
        with program.loop("job", self.jobs, parallel=True) as job:
            for at, length in self._pieces(job):
                divisor, *others = (splat(each, length) for each in settings)
                steps = program.let(data.load(at, length) / divisor)
                result.store(at, OPERATIONS["quantise"](maths, steps, *others))

    def _range(self, data: Memory) -> list[Expr]:
        program, lanes = self.program, self.lanes
        found = {dtype: program.scratch("ends", self.jobs, dtype) for dtype in _ENDS}
        with program.loop("job", self.jobs, parallel=True) as job:
            peaks = {
                dtype: [
                    Register(program, reinterpreted(dtype, splat(zero, lanes)))
                    for _ in range(_UNROLL)
                ]
                for dtype, zero in _ENDS.items()
            }
            for at, length in self._pieces(job):
                for place, (start, count) in enumerate(spans(length, lanes)):
                    values = program.let(resized(data.load(at + start, count), lanes))
                    for dtype, own in peaks.items():
                        own[place].set(tirx.Max(reinterpreted(dtype, values), own[place].get()))
            for dtype, own in peaks.items():
                vector = functools.reduce(tirx.Max, (peak.get() for peak in own))
                found[dtype].store(job, across_lanes(program, vector, tirx.Max))
        bits = (
            functools.reduce(tirx.Max, map(ends.load, range(self.jobs))) for ends in found.values()
        )
        return [program.let(reinterpreted("float32", each)) for each in bits]

    def _pieces(self, job: Index) -> Iterator[tuple[Index, int]]:
        program, whole = self.program, _UNROLL * self.lanes
        first, count = 0, self.size
        if self.jobs > 1:
            share = ceil_div(self.size, self.jobs * whole) * whole
            first = program.let(job * share)
            count = program.let(tirx.max(tirx.min(as_index(self.size - first), share), 0))
        for start, length in program.pieces("vector", count, whole, then=self.lanes):
            yield first + start, length
