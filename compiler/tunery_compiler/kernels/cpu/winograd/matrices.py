"""Winograd's F(m, 3), by Toom-Cook interpolation: m outputs = A [(G weights) * (B inputs)]."""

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
_POINTS = (0, 1, -1, 2, -2)
OUTPUT_SIZES = (2, 3, 4)

Square = list[list[Expr]]


@dataclass(frozen=True)
class Transforms:
    inputs: Array
    weights: Array
    outputs: Array
    recovery: Array  # It undoes `weights`.
    multiple: int = 1  # Along each axis, the outputs are so many times too large.


@functools.cache
def transforms(outputs: int) -> Transforms:
    points = np.array(_POINTS[: outputs + KERNEL - 2], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's basis. Its denominators go to the weights, so the run-time matrices are integers.
    others = [np.delete(points, n) for n in range(len(points))]
    numerators = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    # A filter's values at 0 and at infinity are its ends. Those at 1 and -1 differ by its middle.
    recovery = np.zeros((KERNEL, len(points) + 1))
    recovery[0, 0], recovery[2, -1] = denominators[0], 1
    recovery[1, 1:3] = denominators[1] / 2, -denominators[2] / 2
    return Transforms(
        inputs=np.vstack([*numerators, polynomial.polyfromroots(points)]),
        weights=evaluation(KERNEL) / np.array([*denominators, 1])[:, None],
        outputs=evaluation(outputs).T,
        recovery=recovery,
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

    def times_matrix(values: Sequence[Expr]) -> list[Expr]:
        named = [program.let(value) for value in values]
        return [program.let(_weighted_sum(row, named)) for row in matrix]

    columns = zip(*(times_matrix(row) for row in square), strict=True)
    return [list(row) for row in zip(*(times_matrix(column) for column in columns), strict=True)]


def _weighted_sum(factors: Array, values: Sequence[Expr]) -> Expr:
    # Starting from a factor of 1 makes every further term a single instruction.
    order = sorted(np.flatnonzero(factors).tolist(), key=lambda n: factors[n] != 1)
    dtype, lanes = dtype_of(values[0]), lanes_of(values[0])
    number = int if "int" in dtype else float
    total, *terms = (values[n] * splat(number(factors[n]), lanes, dtype) for n in order)
    for term in terms:
        total = term + total
    return total
