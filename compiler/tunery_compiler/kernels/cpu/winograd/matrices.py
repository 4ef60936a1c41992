"""Winograd's F(m, r), by Toom-Cook interpolation: m outputs = A [(G weights) * (B inputs)]."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import polynomial

from tunery.arrays import Array
from tunery_compiler.tir.program import Expr, Program, dtype_of, lanes_of, splat

KERNEL = 3
# With more points than these, float32 loses too many digits. One more point is at infinity.
POINTS = (0, 1, -1, 2, -2, 0.5)
OUTPUT_SIZES = (2, 3, 4)

Square = list[list[Expr]]


@dataclass(frozen=True)
class Transforms:
    inputs: Array
    weights: Array  # Each row evaluates a filter at one point, and divides by its denominator.
    outputs: Array
    denominators: Array
    multiple: int = 1  # Along each axis, the outputs are so many times too large.

    @property
    def recovery(self) -> Array:
        """It undoes `weights`, for three taps."""
        # A filter's ends are its values at 0 and infinity. Those at 1 and -1 differ by its middle.
        recovery = np.zeros((KERNEL, len(self.denominators)))
        recovery[0, 0], recovery[2, -1] = self.denominators[0], 1
        recovery[1, 1:3] = self.denominators[1:3] * (0.5, -0.5)
        return recovery


def evaluation(points: int, terms: int) -> Array:
    """Of a polynomial at so many points, the last of which is at infinity."""
    finite = np.array(POINTS[: points - 1], float)
    return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])


@functools.cache
def transforms(outputs: int, taps: int = KERNEL) -> Transforms:
    side = outputs + taps - 1
    points = np.array(POINTS[: side - 1], float)
    # Lagrange's basis. Its denominators go to the weights, so the run-time matrices are integers.
    others = [np.delete(points, n) for n in range(len(points))]
    numerators = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    differences = (point - roots for point, roots in zip(points, others, strict=True))
    denominators = np.array([*map(np.prod, differences), 1])
    return Transforms(
        inputs=np.vstack([*numerators, polynomial.polyfromroots(points)]),
        weights=evaluation(side, taps) / denominators[:, None],
        outputs=evaluation(side, outputs).T,
        denominators=denominators,
    )


@functools.cache
def whole_transforms(outputs: int, largest_weight: int) -> Transforms:
    """Without fractions. Transformed bytes and weights fit int16."""
    plain = transforms(outputs)
    denominators = np.rint(1 / np.abs(plain.weights).min(1, initial=1, where=plain.weights != 0))
    multiple = math.lcm(*denominators.astype(int))
    weights = plain.weights * multiple
    # What would make a row of weights too large moves to the outputs.
    most_gain = math.isqrt(np.iinfo(np.int16).max // largest_weight)
    moved = 2 ** np.ceil(np.log2(np.abs(weights).sum(1) / most_gain)).clip(min=0)
    weights, results = np.rint(weights / moved[:, None]), plain.outputs * moved
    return replace(plain, weights=weights, outputs=results, multiple=multiple)


def on_both_axes(program: Program, matrix: Array, square: Square) -> Square:
    """matrix . square . matrix transposed."""
    columns = zip(*(times(program, matrix, row) for row in square), strict=True)
    done = (times(program, matrix, column) for column in columns)
    return [list(row) for row in zip(*done, strict=True)]


def times(program: Program, matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """The rows or the columns of two opposite points differ only in signs, and share their work."""
    matrix, named = matrix.astype(float), [program.let(value) for value in values]
    for n in _opposites(matrix.T):
        same, other = _by_sign(*matrix.T[n : n + 2])
        named[n : n + 2] = map(program.let, (named[n] + named[n + 1], named[n] - named[n + 1]))
        matrix[:, n], matrix[:, n + 1] = same, other
    results = {}
    for n in _opposites(matrix):
        same, other = (program.let(_weighted_sum(f, named)) for f in _by_sign(*matrix[n : n + 2]))
        results[n], results[n + 1] = same + other, same - other
    return [
        program.let(results[n] if n in results else _weighted_sum(row, named))
        for n, row in enumerate(matrix)
    ]


def _opposites(rows: Array) -> list[int]:
    """The first of each pair that is worth sharing."""
    return [
        n
        for n in range(1, len(rows) - 1, 2)
        if np.array_equal(*np.abs(rows[n : n + 2]))
        and np.count_nonzero(rows[n]) > 2
        and all(map(np.any, _by_sign(*rows[n : n + 2])))
    ]


def _by_sign(one: Array, other: Array) -> tuple[Array, Array]:
    """The factors of `one` that `other` has too, and those that it has negated."""
    return (one + other) / 2, (one - other) / 2


def _weighted_sum(factors: Array, values: Sequence[Expr]) -> Expr:
    # Starting from a factor of 1 makes every further term a single instruction.
    order = sorted(np.flatnonzero(factors).tolist(), key=lambda n: factors[n] != 1)
    dtype, lanes = dtype_of(values[0]), lanes_of(values[0])
    number = int if "int" in dtype else float
    total, *terms = (values[n] * splat(number(factors[n]), lanes, dtype) for n in order)
    for term in terms:
        total = term + total
    return total
