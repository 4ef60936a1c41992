"""Softmax and normalisation: each row is reduced to a number or two, and then scaled by them."""

import functools
import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

from tvm import tirx

from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.lanes import across_lanes, padded
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Program,
    Register,
    as_float,
    ceil_div,
    is_known,
    smaller,
    spans,
    splat,
)
from tunery_compiler.tir.sums import LONGEST_CHAIN, narrowed, widened
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads import Normalise, RowWise, Softmax, Workload
from tunery_compiler.workloads.dims import greatest, typical

Work = TypeVar("Work", bound=RowWise)
Term = Callable[[int, Index, int], Expr]  # Takes a row's place in its group, a channel and lanes.
Terms = Callable[[int, Index, int], list[Expr]]  # The same, for several sums in one pass.

_MOST_TOTALS = 8


class _Rows:
    """A few rows that are worked on side by side, so that none waits for its own sums."""

    def __init__(self, program: Program, count: int, channels: Index, lanes: int, unroll: int):
        self._program = program
        self._count, self.channels = count, channels
        self._lanes, self._unroll = lanes, unroll

    def vectors(
        self, unroll: int = 1, first: Index = 0, count: Index = None
    ) -> Iterator[tuple[int, int, Index, int]]:
        """Yields a row, a vector's place among those unrolled, its channel and its lanes."""
        step, count = unroll * self._lanes, self.channels if count is None else count
        for start, length in self._program.pieces("channel", count, step, then=self._lanes):
            for place, (offset, lanes) in enumerate(spans(length, self._lanes)):
                for row in range(self._count):
                    yield row, place, first + start + offset, lanes

    def peaks(self, term: Term) -> list[Expr]:
        (vectors,) = self._reduce(lambda *where: [term(*where)], 1, tirx.Max, -math.inf)
        return [across_lanes(self._program, vector, tirx.Max) for vector in vectors]

    def sums(self, terms: Terms, kinds: int = 1, count: Index = None) -> list[list[Expr]]:
        """For each kind of term, the sum of each row, or of its first `count` channels."""
        program, count = self._program, self.channels if count is None else count
        block = LONGEST_CHAIN * self._lanes
        if is_known(count) and count <= block:
            sums = self._reduce(terms, kinds, operator.add, 0, 0, count)
            return [[across_lanes(program, row, operator.add) for row in kind] for kind in sums]
        zero = widened(splat(0, 1))
        totals = [[Register(program, zero) for _ in range(self._count)] for _ in range(kinds)]
        for first, length in program.chunks("block", count, block):
            sums = self._reduce(terms, kinds, operator.add, 0, first, length)
            for total, row in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                total.set(total.get() + widened(across_lanes(program, row, operator.add)))
        return [[program.let(narrowed(total.get())) for total in kind] for kind in totals]

    def _reduce(
        self,
        terms: Terms,
        kinds: int,
        combine: Callable[[Expr, Expr], Expr],
        start: float,
        first: Index = 0,
        count: Index = None,
    ) -> list[list[Expr]]:
        """A vector for each kind of term and each row."""
        program, neutral = self._program, splat(start, self._lanes)
        # More totals than this would not stay in the registers.
        places = min(self._unroll, max(_MOST_TOTALS // (kinds * self._count), 1))
        totals = [
            [[Register(program, neutral) for _ in range(places)] for _ in range(self._count)]
            for _ in range(kinds)
        ]
        for row, place, channel, lanes in self.vectors(self._unroll, first, count):
            for kind, value in zip(totals, terms(row, channel, lanes), strict=True):
                total = kind[row][place % places]
                total.set(combine(padded(value, self._lanes, start), total.get()))
        return [
            [functools.reduce(combine, (total.get() for total in row)) for row in kind]
            for kind in totals
        ]


class RowWiseTemplate(ProgramTemplate[Work]):
    cycles_per_vector: float

    @abstractmethod
    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        """Reduce the rows, and return how to compute any vector of their results."""

    def space(self) -> Space:
        work, most = self.workload, ceil_div(typical(self.workload.channels), self.target.lanes)

        def unroll(knobs: Knobs) -> list[int]:
            return [n for n in (1, 2, 4) if n <= min(most, _MOST_TOTALS // knobs["rows"])]

        rows = Knob("rows", [count for count in (1, 2, 4) if count <= greatest(work.rows)])
        return Grid(rows, Knob("unroll", unroll, given=["rows"]))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"])

    def estimate(self, knobs: Knobs) -> float:
        rows, channels = map(typical, self.workload.output_shape)
        sums = knobs["rows"] * knobs["unroll"]
        per_vector = self.cycles_per_vector + 6 / sums + 0.2 * sums
        per_row = ceil_div(channels, self.target.lanes) * per_vector + 60 / knobs["rows"]
        return self.on_threads(rows * per_row, ceil_div(rows, knobs["rows"]))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, size = buffers.sizes.workload, knobs["rows"]
        with program.loop("group", ceil_div(work.rows, size), parallel=True) as group:
            for length in program.lengths(group, work.rows, size):
                for place, count in program.pieces("row", length, size):
                    rows = _Rows(program, count, work.channels, self.target.lanes, knobs["unroll"])
                    self._emit_rows(program, buffers, rows, group * size + place)

    def _emit_rows(self, program: Program, buffers: Buffers, rows: _Rows, first: Index) -> None:
        def load(row: int, channel: Index, lanes: int) -> Expr:
            return buffers.inputs[0].load((first + row) * rows.channels + channel, lanes)

        result = self.result(program, rows, load)
        for row, _, channel, lanes in rows.vectors():
            buffers.output.store(first + row, channel, program.let(result(row, channel, lanes)))


class NormaliseTemplate(RowWiseTemplate[Normalise]):
    name = "normalise"
    version = 1
    cycles_per_vector = 4

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Normalise)

    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        if self.workload.centres:
            return self._standardised(program, rows, load)
        (squares,) = rows.sums(lambda *where: [(value := program.let(load(*where))) * value])
        scales = [self._scale(program, total / as_float(rows.channels)) for total in squares]
        return lambda row, at, lanes: load(row, at, lanes) * splat(scales[row], lanes)

    def _standardised(self, program: Program, rows: _Rows, load: Term) -> Term:
        """The corrected two-pass algorithm (Chan, Golub and LeVeque, 1983).

        The deviations from a guess at the mean give both that guess's error and the variance.
        """
        channels, step = rows.channels, _MOST_TOTALS * self.target.lanes
        # The mean of a quarter is within two standard deviations of the whole row's.
        sample = smaller(ceil_div(channels, 4 * step) * step, channels)
        (totals,) = rows.sums(lambda *where: [load(*where)], count=sample)
        guesses = [program.let(total * (1 / as_float(sample))) for total in totals]

        def deviations(row: int, channel: Index, lanes: int) -> list[Expr]:
            value = program.let(load(row, channel, lanes) - splat(guesses[row], lanes))
            return [value, value * value]

        centres, scales, shifts = [], [], []
        for guess, total, squares in zip(guesses, *rows.sums(deviations, kinds=2), strict=True):
            error = program.let(total / as_float(channels))
            variance = squares * (1 / as_float(channels)) - error * error
            scales.append(self._scale(program, tirx.Max(splat(0, 1), variance)))
            centres.append(program.let(guess + error))
            # Far from zero, what the centre loses in rounding can be much of a deviation.
            shifts.append(program.let((centres[-1] - guess - error) * scales[-1]))

        def result(row: int, channel: Index, lanes: int) -> Expr:
            centre, scale, shift = (splat(each[row], lanes) for each in (centres, scales, shifts))
            return (load(row, channel, lanes) - centre) * scale + shift

        return result

    def _scale(self, program: Program, variance: Expr) -> Expr:
        return program.let(1.0 / tirx.sqrt(variance + self.workload.epsilon))


class SoftmaxTemplate(RowWiseTemplate[Softmax]):
    name = "softmax"
    version = 1
    cycles_per_vector = 9

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Softmax)

    def result(self, program: Program, rows: _Rows, load: Term) -> Term:
        channels, maths = rows.channels, VectorMath(program.let)
        peaks = rows.peaks(load)
        powers = program.scratch("powers", len(peaks) * channels)

        def power(row: int, channel: Index, lanes: int) -> list[Expr]:
            value = maths.exp_below_zero(load(row, channel, lanes) - splat(peaks[row], lanes))
            powers.store(row * channels + channel, value)
            return [value]

        scales = [program.let(1.0 / total) for total in rows.sums(power)[0]]
        return lambda row, channel, lanes: (
            powers.load(row * channels + channel, lanes) * splat(scales[row], lanes)
        )
