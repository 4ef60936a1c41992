"""Lets an instruction that saturates multiply weights of which only a few are large.

The second weight of each pair that could saturate leaves its panel. Alone it is safe, so a tile
adds it in an extra step. Each vector of columns has its own list of those steps.
"""

from collections.abc import Iterator

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.gemm import zero_points
from tunery_compiler.kernels.gemm.loops import ExtraSteps
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.tir.program import Expr, Index, Memory, Program, cast, ceil_div, reinterpreted
from tunery_compiler.workloads.small_weights import STEPS_FOR_EACH_EXTRA, by_step, large_weights


def pack(product: Gemm, matrix: Array) -> Array:
    """The panels and the columns' sums, and then the extra steps: where each list starts, their
    places along the depth, and their weights."""
    large = large_weights(matrix)
    steps = by_step(large, product.lanes)
    vectors, places = np.nonzero(steps.any(-1))
    if (spare := _room(product) - len(places)) < 0:
        raise ValueError(f"These weights would saturate {product.microkernel.name}.")
    starts = np.searchsorted(vectors, np.arange(len(steps) + 1))
    numbers = np.concatenate([starts, np.pad(places, (0, spare))]).astype("<i4")
    weights = np.pad(steps[vectors, places], [(0, spare), (0, 0)])
    panels = zero_points.pack(product, [matrix - large], whole=[matrix])
    return np.concatenate([panels, numbers.view(np.int8), weights.ravel()])


def extra_steps(program: Program, product: Gemm, packed: Memory) -> ExtraSteps:
    at = product.layout.size + 4 * product.columns
    size, lists = product.lanes * product.microkernel.depth_step, _vectors(product) + 1

    def number(place: Index) -> Expr:
        return program.let(cast("int64", reinterpreted("int32", packed.load(at + 4 * place, 4))))

    def steps(column: Index) -> Iterator[tuple[Index, Expr]]:
        first, end = (number(column // product.lanes + n) for n in range(2))
        with program.loop("extra", end - first) as step:
            place = at + 4 * (lists + _room(product)) + (first + step) * size
            yield number(lists + first + step), program.let(packed.load(place, size))

    return steps


def _vectors(product: Gemm) -> int:
    return ceil_div(product.columns, product.lanes)


def _room(product: Gemm) -> int:
    """Layers with one workload share a kernel, so their packed weights must have one size."""
    return _vectors(product) * product.layout.steps // STEPS_FOR_EACH_EXTRA
