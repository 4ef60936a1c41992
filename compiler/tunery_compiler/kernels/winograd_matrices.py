"""Winograd's F(m, 3), by Toom-Cook interpolation: m outputs = A [(G weights) * (B inputs)]."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from tunery.arrays import Array

KERNEL = 3
# With more points than these, float32 loses too many digits. One more point is at infinity.
_POINTS = (0, 1, -1, 2, -2)
OUTPUT_SIZES = (2, 3, 4)


@dataclass(frozen=True)
class Transforms:
    inputs: Array
    weights: Array
    outputs: Array


@functools.cache
def transforms(outputs: int) -> Transforms:
    points = np.array(_POINTS[: outputs + KERNEL - 2], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's basis. Its denominators go to the weights, so the run-time matrices are integers.
    others = [np.delete(points, n) for n in range(len(points))]
    numerators = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    return Transforms(
        inputs=np.vstack([*numerators, polynomial.polyfromroots(points)]),
        weights=evaluation(KERNEL) / np.array([*denominators, 1])[:, None],
        outputs=evaluation(outputs).T,
    )
