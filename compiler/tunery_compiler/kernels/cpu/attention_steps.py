"""Attention for a decoder's step, whose few queries would leave the lanes of a panel empty.

Here a query's channels lie along the lanes. Heads that share their keys and values go together, so
the cache is read once.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunery_compiler.kernels.cpu.heads import LOWEST, Head
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import across_lanes, interleaved, padded, resized, sums_of_lanes
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    ceil_div,
    smaller,
    spans,
    splat,
)
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads import Attention, Workload, dims

FEWEST_IN_A_PANEL = 4
_MOST_TOGETHER = 4


class AttentionStepTemplate(ProgramTemplate[Attention]):
    name = "attention_step"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Attention) and is_step(workload)

    def space(self) -> Iterable[Knobs]:
        return [{}]

    def estimate(self, knobs: Knobs) -> float:
        work = self.workload
        return self.on_threads(work.operations / self.target.lanes, dims.product(work.batch))

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        attend_singly(program, buffers, self.workload, self.target)


def is_step(workload: Attention) -> bool:
    return dims.greatest(workload.queries) < FEWEST_IN_A_PANEL


def attend_singly(program: Program, buffers: Buffers, workload: Attention, target: Target) -> None:
    work, together = buffers.sizes.workload, _together(workload)
    with program.loop("job", math.prod(work.batch) // together, parallel=True) as job:
        room = program.let((work.keys // target.lanes + 1) * target.lanes)
        scores = program.scratch("scores", together * room)
        factors = program.scratch("factors", together, on_stack=True)
        with program.loop("query", work.queries) as query:
            step = _Step(program, work, target, query, scores, room)
            with program.loop("head", together) as n:
                factors.store(n, step.weigh(Head.of(program, buffers, job * together + n), n))
            heads = [Head.of(program, buffers, job * together + n) for n in range(together)]
            step.add_values(heads, factors)


def _together(workload: Attention) -> int:
    """How many neighbouring heads are done at once."""
    group = workload.batch[-1] if workload.batch else 1
    if not isinstance(group, int) or group == 1 or workload.inputs[2].strides[-3] != 0:
        return 1
    return max(n for n in range(1, _MOST_TOGETHER + 1) if group % n == 0)


@dataclass
class _Step:
    """One query of some heads. Each head has `room` for its scores."""

    program: Program
    work: Any
    target: Target
    query: Index
    scores: Memory
    room: Index

    def weigh(self, head: Head, number: Index) -> Expr:
        """Leaves the powers of its scores. Returns the factor that makes them add up to 1."""
        program, work, lanes = self.program, self.work, self.target.lanes
        maths, first = VectorMath(program.let), program.let(number * self.room)
        peak, total = splat(self._score(head, first), lanes), Register(program, splat(0, lanes))
        with program.loop("keys", ceil_div(work.keys, lanes)) as part:
            at = program.let(first + part * lanes)
            left = splat(cast("int32", as_index(smaller(work.keys - part * lanes, lanes))), lanes)
            power = maths.exp_below_zero(self.scores.load(at, lanes) - peak)
            power = program.let(maths.where(tirx.Ramp(0, 1, lanes) < left, power, 0.0))
            self.scores.store(at, power)
            total.set(total.get() + power)
        whole = across_lanes(program, total.get(), operator.add)
        if not work.zeroes_nan:
            return maths.where(as_index(work.keys) > 0, splat(1, 1) / whole, 1.0)
        with program.when(tirx.isnan(whole)), program.loop("key", work.keys) as key:
            self.scores.store(first + key, splat(0, 1))
        return maths.where(whole > 0.0, splat(1, 1) / whole, 1.0)

    def _score(self, head: Head, first: Index) -> Expr:
        """Returns the highest. Lanes beyond the last key repeat it."""
        program, work, lanes = self.program, self.work, self.target.lanes
        pieces, peak = spans(work.depth, lanes), Register(program, splat(LOWEST, lanes))
        query = [program.let(head.queries.load(self.query, *each) * work.scale) for each in pieces]
        maths, sums = VectorMath(program.let), program.scratch("sums", lanes**2, on_stack=True)
        with program.loop("keys", ceil_div(work.keys, lanes)) as part:
            with program.loop("key", lanes) as lane:
                key = program.let(smaller(part * lanes + lane, work.keys - 1))
                products = (
                    padded(own * head.keys.load(key, *piece), lanes, 0)
                    for own, piece in zip(query, pieces, strict=True)
                )
                sums.store(lane * lanes, functools.reduce(lambda a, b: b + a, products))
            keys = [program.let(smaller(part * lanes + n, work.keys - 1)) for n in range(lanes)]
            given = [
                program.let(interleaved([mask.load(key, self.query, 1) for key in keys]))
                for mask in head.masks
            ]
            score = sums_of_lanes(program, [sums.load(n * lanes, lanes) for n in range(lanes)])
            score = program.let(work.masked(maths.where, maths.tanh, score, given))
            self.scores.store(first + part * lanes, score)
            peak.set(tirx.Max(score, peak.get()))
        return across_lanes(program, peak.get(), tirx.Max)

    def add_values(self, heads: Sequence[Head], factors: Memory) -> None:
        program, lanes = self.program, self.target.lanes
        vectors = max((self.target.registers - 2 - len(heads)) // len(heads), 1)
        width = lanes * min(2 ** (vectors.bit_length() - 1), 8)
        for first, count in program.pieces("columns", self.work.columns, width):
            pieces = [(first + at, length) for at, length in spans(count, lanes)]
            sums = [[Register(program, splat(0, lanes)) for _ in pieces] for _ in heads]
            with program.loop("key", self.work.keys) as key:
                weights = [
                    program.let(splat(self.scores.load(n * self.room + key), lanes))
                    for n in range(len(heads))
                ]
                for piece, totals in zip(pieces, zip(*sums, strict=True), strict=True):
                    value = program.let(resized(heads[0].values.load(key, *piece), lanes))
                    for weight, total in zip(weights, totals, strict=True):
                        total.set(weight * value + total.get())
            for n, (head, own) in enumerate(zip(heads, sums, strict=True)):
                for (column, length), total in zip(pieces, own, strict=True):
                    result = resized(total.get() * splat(factors.load(n), lanes), length)
                    head.output.memory.store(head.output.at(self.query, column), result)
