"""Walks decision trees, and joins the weights of the leaves that each row reaches.

Several walks go in step and without branches. So no turn is mispredicted, and their loads overlap.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    ceil_div,
    dtype_of,
    lanes_of,
    reinterpreted,
    smaller,
    splat,
)

# The words of a node, which are integers as wide as the data. A walk goes on to the node at NEXT,
# or to the one after that if the feature is from LOW to HIGH. A leaf has NaN as its LOW, its number
# as its HIGH, and is its own NEXT.
FEATURE, LOW, HIGH, NEXT = range(WORDS := 4)

Join = Literal["sum", "min", "max"]

_WALKS = 8
_STEPS = 2  # Between two tests of whether all walks have ended.
_BLOCK = 128  # So many rows go through the same trees, while those are in the cache.

# LLVM cannot see through it. Else it joins the walks into vectors, whose gathers are far slower.
_AS_SCALAR = """
define i64 @as_scalar(i64 %value) {
  %same = call i64 asm "", "=r,0"(i64 %value) nounwind memory(none)
  ret i64 %same
}
"""


@dataclass(frozen=True)
class Forest(Routine):
    """Takes rows of features, the nodes, and each leaf's weights and first target. Gives scores.

    The first nodes are the roots. Weights are joined in their order. The least and the greatest
    pass over weights that are NaN, and are NaN if there are no others.
    """

    name = "forest"
    trees: int
    join: Join

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        data, table, weights, firsts, scores = tensors
        (rows, features), targets, width = data.shape, scores.shape[1], weights.shape[1]
        nothing = splat(0.0 if self.join == "sum" else float("nan"), 1, scores.dtype)

        def add(row: Index, leaf: Expr) -> None:
            first = 0 if width == targets else cast("int64", firsts.load(leaf))
            for column, lanes in program.pieces("target", width, target.lanes):
                at = program.let(row * targets + first + column)
                weight = weights.load(leaf * width + column, lanes)
                scores.store(at, self._joined(scores.load(at, lanes), weight))

        with program.loop("block", ceil_div(rows, _BLOCK), parallel=True) as block:
            start = block * _BLOCK
            length = program.let(smaller(rows - start, _BLOCK))
            with program.loop("score", length * targets) as score:
                scores.store(start * targets + score, nothing)
            for tree, trees in program.pieces("tree", self.trees, _WALKS):
                for row, count in program.pieces("row", length, _WALKS // trees):
                    walks = [
                        (start + row + m, tree + n) for m in range(count) for n in range(trees)
                    ]
                    starts = [(own * features, root * WORDS) for own, root in walks]
                    leaves = _leaves(program, data, table, starts)
                    for (own, _), leaf in zip(walks, leaves, strict=True):
                        add(own, leaf)

    def _joined(self, score: Expr, weight: Expr) -> Expr:
        if self.join == "sum":
            return score + weight
        wins = weight < score if self.join == "min" else weight > score
        is_first = tirx.Not(score <= splat(float("inf"), lanes_of(score), dtype_of(score)))
        return tirx.Select(tirx.Or(wins, is_first), weight, score)


def _leaves(
    program: Program, data: Memory, table: Memory, walks: Sequence[tuple[Index, Index]]
) -> list[Expr]:
    """Each walk is given by where its row and its root begin."""
    places = [Register(program, as_index(root)) for _, root in walks]
    moves = Register(program, as_index(1))
    program.link(_AS_SCALAR)

    def word(node: Expr, which: int) -> Expr:
        return cast("int64", table.load(node + which))

    with program.as_long_as(tirx.NE(moves.get(), as_index(0))):
        for place, (row, _) in list(zip(places, walks, strict=True)) * _STEPS:
            node = program.let(place.get())
            value = program.let(data.load(row + word(node, FEATURE)))
            low, high = (reinterpreted(data.dtype, table.load(node + n)) for n in (LOW, HIGH))
            is_inside = tirx.And(low <= value, value <= high)
            after = word(node, NEXT) + WORDS * cast("int64", is_inside)
            place.set(tirx.call_pure_extern("int64", "as_scalar", after))
        distances = (tirx.bitwise_xor(each.get(), word(each.get(), NEXT)) for each in places)
        moves.set(functools.reduce(tirx.bitwise_or, distances))
    return [program.let(word(place.get(), HIGH)) for place in places]
