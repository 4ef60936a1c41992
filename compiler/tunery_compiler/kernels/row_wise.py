"""Softmax and normalisation: each row is reduced to a number or two, and then scaled by them."""

import functools
import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tvm import tirx

from tunery_compiler.kernels.lanes import across_lanes, resized
from tunery_compiler.kernels.program import Expr, Index, Program, Register, ceil_div, spans, splat
from tunery_compiler.kernels.template import Arguments, Knobs, ProgramTemplate
from tunery_compiler.kernels.vector_math import VectorMath
from tunery_compiler.kernels.workloads import Normalise, RowWise, Softmax, Workload

Work = TypeVar("Work", bound=RowWise)
Term = Callable[[int, Index, int], Expr]  # Takes a row's place in its group, a channel and lanes.


class _Rows:
    """A few rows that are worked on side by side, so that none waits for its own sums."""

    def __init__(self, program: Program, count: int, channels: int, lanes: int, unroll: int):
        self._program = program
        self._count, self._channels = count, channels
        self._lanes, self._unroll = lanes, unroll

    def vectors(self, unroll: int = 1) -> Iterator[tuple[int, int, Index, int]]:
        """Yields a row, a vector's place among those unrolled, its channel and its lanes."""
        for start, length in self._program.pieces("channel", self._channels, unroll * self._lanes):
            for place, (offset, lanes) in enumerate(spans(length, self._lanes)):
                for row in range(self._count):
                    yield row, place, start + offset, lanes

    def reduce(self, term: Term, combine: Callable[[Expr, Expr], Expr], start: float) -> list[Expr]:
        program, neutral = self._program, splat(start, self._lanes)
        totals = [
            [Register(program, neutral) for _ in range(self._unroll)] for _ in range(self._count)
        ]
        for row, place, channel, lanes in self.vectors(self._unroll):
            value = term(row, channel, lanes)
            if lanes < self._lanes:
                is_real = tirx.Ramp(0, 1, self._lanes) < tirx.Broadcast(lanes, self._lanes)
                value = tirx.Select(is_real, resized(value, self._lanes), neutral)
            totals[row][place].set(combine(value, totals[row][place].get()))
        merged = (functools.reduce(combine, (total.get() for total in row)) for row in totals)
        return [across_lanes(program, vector, combine) for vector in merged]


class RowWiseTemplate(ProgramTemplate[Work]):
    cycles_per_vector: float

    @abstractmethod
    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        """Reduce the rows, and return how to compute any vector of their results."""

    def space(self) -> Iterable[Knobs]:
        work = self.workload
        for rows, unroll in itertools.product((1, 2, 4), (1, 2, 4)):
            fits = rows <= work.rows and unroll <= ceil_div(work.channels, self.target.lanes)
            if fits and rows * unroll <= 8:
                yield {"rows": rows, "unroll": unroll}

    def estimate(self, knobs: Knobs) -> float:
        work, sums = self.workload, knobs["rows"] * knobs["unroll"]
        per_vector = self.cycles_per_vector + 6 / sums + 0.2 * sums
        per_row = ceil_div(work.channels, self.target.lanes) * per_vector + 60 / knobs["rows"]
        return self.on_threads(work.rows * per_row, ceil_div(work.rows, knobs["rows"]))

    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None:
        work, size = self.workload, knobs["rows"]
        with program.loop("group", ceil_div(work.rows, size), parallel=True) as group:

            def load(row: int, channel: Index, lanes: int) -> Expr:
                at = (group * size + row) * work.channels + channel
                return arguments.tensors[0].load(at, lanes)

            for count in program.lengths(group, work.rows, size):
                rows = _Rows(program, count, work.channels, self.target.lanes, knobs["unroll"])
                result = self.result(program, rows, load)
                for row, _, channel, lanes in rows.vectors():
                    value = program.let(result(row, channel, lanes))
                    arguments.output.store(group * size + row, channel, value)


class NormaliseTemplate(RowWiseTemplate[Normalise]):
    name = "normalise"
    version = 1
    cycles_per_vector = 4

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Normalise)

    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        work = self.workload

        def means(term: Term) -> list[Expr]:
            totals = rows.reduce(term, operator.add, 0)
            return [program.let(total / float(work.channels)) for total in totals]

        # Two passes: the mean of squares less the squared mean fails on rows far from zero.
        centres = means(load) if work.centres else None

        def deviation(row: int, channel: Index, lanes: int) -> Expr:
            value = load(row, channel, lanes)
            return program.let(value - splat(centres[row], lanes) if centres else value)

        variances = means(lambda *where: (value := deviation(*where)) * value)
        scales = [program.let(1.0 / tirx.sqrt(v + work.epsilon)) for v in variances]
        return lambda row, at, lanes: deviation(row, at, lanes) * splat(scales[row], lanes)


class SoftmaxTemplate(RowWiseTemplate[Softmax]):
    name = "softmax"
    version = 1
    cycles_per_vector = 9

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Softmax)

    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        channels, maths = self.workload.channels, VectorMath(program.let)
        peaks = rows.reduce(load, tirx.Max, -math.inf)
        powers = program.scratch("powers", len(peaks) * channels)

        def power(row: int, channel: Index, lanes: int) -> Expr:
            value = maths.exp_below_zero(load(row, channel, lanes) - splat(peaks[row], lanes))
            powers.store(row * channels + channel, value)
            return value

        scales = [program.let(1.0 / total) for total in rows.reduce(power, operator.add, 0)]
        return lambda row, channel, lanes: (
            powers.load(row * channels + channel, lanes) * splat(scales[row], lanes)
        )
