"""The kernel for `tunery_formats.suppression.SUPPRESS`, which says what it computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Expr, Index, Memory, Program, splat


@dataclass(frozen=True)
class Suppression(Routine):
    name = "suppress"

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        boxes, classes, valid, overlap, kept = tensors
        batch, count = valid.shape

        def corners(box: Index) -> list[Expr]:
            return [program.let(boxes.load(4 * box + number)) for number in range(4)]

        def is_kept(box: Index) -> Expr:
            return tirx.NE(kept.load(box), 0)

        with program.loop("image", batch, parallel=True) as image:
            with program.loop("box", count) as box:
                kept.store(image * count + box, valid.load(image * count + box))
            with program.loop("rank", count - 1) as rank:
                better = image * count + rank
                with program.when(is_kept(better)):
                    ours, kind = corners(better), program.let(classes.load(better))
                    with program.loop("later", count - 1 - rank) as later:
                        worse = better + 1 + later
                        with program.when(
                            tirx.And(is_kept(worse), tirx.EQ(classes.load(worse), kind))
                        ):
                            share = _intersection_over_union(program, ours, corners(worse))
                            with program.when(share > overlap.load(0)):
                                kept.store(worse, tirx.IntImm("int32", 0))


def _intersection_over_union(program: Program, one: list[Expr], other: list[Expr]) -> Expr:
    width, height = (
        tirx.Max(tirx.Min(one[n + 2], other[n + 2]) - tirx.Max(one[n], other[n]), splat(0, 1))
        for n in range(2)
    )
    shared = program.let(width * height)
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    return shared / (first + second - shared)
