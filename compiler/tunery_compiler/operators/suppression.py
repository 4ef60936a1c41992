"""Non-maximum suppression."""

import math

from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor


def _corners(b: Builder, boxes: Tensor, are_centred: bool) -> Tensor:
    """The lesser coordinates of each box, and then the greater."""

    def element(index: Index) -> Value:
        image, box, side, axis = index
        first, second = boxes[image, box, axis], boxes[image, box, 2 + axis]
        if are_centred:
            return s.where(side == 0, first - second / 2, first + second / 2)
        return s.where(side == 0, s.minimum(first, second), s.maximum(first, second))

    return b.compute((*boxes.shape[:2], 2, 2), boxes.dtype, element)


def _overlap(corners: Tensor, one: Index, other: Index) -> Value:
    """The intersection over the union."""
    sides = [
        s.minimum(corners[(*one, 1, n)], corners[(*other, 1, n)])
        - s.maximum(corners[(*one, 0, n)], corners[(*other, 0, n)])
        for n in range(2)
    ]
    first, second = (
        math.prod(corners[(*box, 1, n)] - corners[(*box, 0, n)] for n in range(2))
        for box in (one, other)
    )
    shared = sides[0] * sides[1]
    return s.where((sides[0] > 0) & (sides[1] > 0), shared / (first + second - shared), 0)


@converts("NonMaxSuppression")
def suppress(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    b.require(scores.rank == 3, "the scores do not have three axes")
    batch, classes, count = scores.shape
    b.require_shape(boxes.shape, (batch, count, 4), "the list of boxes")
    (limit,) = b.fixed(s.clamp(most.number() if most else 0, 0, count))
    allowed = most_overlap.number() if most_overlap else 0.0
    b.require((allowed >= 0) & (allowed <= 1), "the overlap is not between 0 and 1")
    threshold = least_score.number() if least_score else None
    corners = _corners(b, boxes, bool(center_point_box))
    selected, found = b.empty((batch * classes * limit, 3), "int64"), b.empty((), "int64")
    waiting = b.empty([count], "int64")
    with b.serial() as code:
        total = code.variable(0)
        with code.each((batch, classes)) as (image, kind):
            left, end = code.variable(0), code.let(total.get() + limit)
            with code.loop(count) as box:
                is_good = True if threshold is None else scores[image, kind, box] > threshold
                with code.when(is_good):
                    code.store(waiting, left.get(), box)
                    left.add(1)
            with code.as_long_as((left.get() > 0) & (total.get() < end)):
                best, before = code.variable(waiting[0]), code.let(left.get())
                with code.loop(before) as place:
                    wins = scores[image, kind, waiting[place]] > scores[image, kind, best.get()]
                    best.set(s.where(wins, waiting[place], best.get()))
                for column, value in enumerate((image, kind, best.get())):
                    code.store(selected, (total.get(), column), value)
                total.add(1)
                left.set(0)
                with code.loop(before) as place:
                    box = code.let(waiting[place])
                    is_covered = _overlap(corners, (image, box), (image, best.get())) > allowed
                    with code.when(s.negate(is_covered | (box == best.get()))):
                        code.store(waiting, left.get(), box)
                        left.add(1)
        code.store(found, (), total.get())
    return b.view(selected, (found[()], 3))
