"""Squared distances between points.

It subtracts first. A matrix product would be faster, but would lose the digits of near points.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Memory, Program, Register, ceil_div, smaller, splat

_VECTORS = 4
_BLOCK = 32  # So many rows meet the same columns, while those are in the cache.


@dataclass(frozen=True)
class Distances(Routine):
    """Takes points as rows, and others as columns. Gives a row of distances for each row."""

    name = "distances"

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        points, others, result = tensors
        (rows, depth), columns = points.shape, others.shape[1]
        vector = target.lanes * 4 // points.itemsize
        with program.loop("block", ceil_div(rows, _BLOCK), parallel=True) as block:
            length = program.let(smaller(rows - block * _BLOCK, _BLOCK))
            for column, lanes in program.pieces("column", columns, _VECTORS * vector, vector):
                with program.loop("row", length) as within:
                    row = block * _BLOCK + within
                    total = Register(program, splat(0.0, lanes, points.dtype))
                    with program.loop("step", depth) as step:
                        own = splat(points.load(row * depth + step), lanes)
                        gap = program.let(own - others.load(step * columns + column, lanes))
                        total.set(total.get() + gap * gap)
                    result.store(row * columns + column, total.get())
