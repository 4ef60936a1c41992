"""The probabilities of classes, from those of their pairs.

This is the second method of Wu, Lin and Weng (2004). It stops where LIBSVM does, which is early
enough to show in the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Expr, Index, Memory, Program, Register, as_index, splat

_MOST_ROUNDS = 100
_TOLERANCE = 0.005  # The classes share it.


@dataclass(frozen=True)
class Coupling(Routine):
    """Takes for each pair the chance that its first class wins, in the order 01, 02, 12."""

    name = "coupling"

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        pairs, result = tensors
        rows, count = result.shape
        form, slopes = program.scratch("form", count * count), program.scratch("slopes", count)
        with program.loop("row", rows) as row:
            _fill_form(program, form, pairs, row * pairs.shape[1], count)
            with program.loop("class", count) as own:
                result.store(row * count + own, splat(1 / count, 1))
            _minimise(program, form, slopes, result, row * count)


def _fill_form(program: Program, form: Memory, pairs: Memory, start: Index, count: int) -> None:
    """The quadratic form that says how far probabilities are from those of the pairs."""
    with program.loop("class", count) as own:
        form.store(own * (count + 1), splat(0, 1))
    pair = Register(program, as_index(start))
    with program.loop("first", count - 1) as first, program.loop("n", count - 1 - first) as later:
        second, wins = first + 1 + later, program.let(pairs.load(pair.get()))
        loses = program.let(1 - wins)
        for one, other, chance in ((first, second, loses), (second, first, wins)):
            form.store(one * (count + 1), form.load(one * (count + 1)) + chance * chance)
            form.store(one * count + other, (0 - wins) * loses)
        pair.set(pair.get() + 1)


def _minimise(program: Program, form: Memory, slopes: Memory, result: Memory, start: Index) -> None:
    """One class at a time. The probabilities keep their sum."""
    (count,), rounds = slopes.shape, Register(program, as_index(_MOST_ROUNDS))

    def share(own: Index) -> Expr:
        return result.load(start + own)

    with program.as_long_as(rounds.get() > 0):
        value, error = Register(program, splat(0, 1)), Register(program, splat(0, 1))
        with program.loop("class", count) as own:
            slope = Register(program, splat(0, 1))
            with program.loop("other", count) as other:
                slope.set(slope.get() + form.load(own * count + other) * share(other))
            slopes.store(own, slope.get())
            value.set(value.get() + share(own) * slope.get())
        with program.loop("class", count) as own:
            error.set(tirx.Max(tirx.abs(slopes.load(own) - value.get()), error.get()))
        is_done = program.let(error.get() < splat(_TOLERANCE / count, 1))
        rounds.set(tirx.Select(is_done, as_index(0), rounds.get() - 1))
        with program.when(tirx.Not(is_done)), program.loop("class", count) as own:
            curvature, slope_here = form.load(own * (count + 1)), program.let(slopes.load(own))
            step = program.let((value.get() - slope_here) / curvature)
            total = program.let(1 + step)
            result.store(start + own, share(own) + step)
            value.set((value.get() + step * (step * curvature + 2 * slope_here)) / total / total)
            with program.loop("other", count) as other:
                moved = slopes.load(other) + step * form.load(own * count + other)
                slopes.store(other, moved / total)
                result.store(start + other, share(other) / total)
