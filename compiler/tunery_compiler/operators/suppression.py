"""Non-maximum suppression."""

import math
from collections.abc import Sequence

from tunery_compiler.kernels.routines.top_k import Heap
from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.serial import Code
from tunery_compiler.tensors.tensor import Tensor

_CHUNK = 64  # A box is compared with so many others at a time, in vectors.


def _corners(b: Builder, boxes: Tensor, are_centred: bool) -> Tensor:
    """The lesser coordinates of each box, and then the greater."""

    def element(index: Index) -> Value:
        image, box, side, axis = index
        first, second = boxes[image, box, axis], boxes[image, box, 2 + axis]
        if are_centred:
            return s.where(side == 0, first - second / 2, first + second / 2)
        return s.where(side == 0, s.minimum(first, second), s.maximum(first, second))

    return b.compute((*boxes.shape[:2], 2, 2), boxes.dtype, element)


def _overlap(one: Sequence[Value], other: Sequence[Value]) -> Value:
    """The intersection over the union, of boxes that are given by their corners."""
    sides = [
        s.where(one[n + 2] < other[n + 2], one[n + 2], other[n + 2])
        - s.where(one[n] > other[n], one[n], other[n])
        for n in range(2)
    ]
    first, second = (math.prod(box[n + 2] - box[n] for n in range(2)) for box in (one, other))
    shared = sides[0] * sides[1]
    return s.where((sides[0] > 0) & (sides[1] > 0), shared / (first + second - shared), 0)


def _is_covered(
    code: Code, box: Sequence[Value], kept: Tensor, count: Size, allowed: Value
) -> Value:
    """By one of the first `count` columns of `kept`."""
    done, hits = code.variable(0), code.variable(s.cast(0, "int32"))
    with code.as_long_as((done.get() < count) & (hits.get() == 0)):
        first = code.let(done.get())
        with code.loop(s.minimum(count - first, _CHUNK)) as n:
            other = [code.let(kept[corner, first + n]) for corner in range(4)]
            hits.add(s.cast(_overlap(box, other) > allowed, "int32"))
        done.add(_CHUNK)
    return hits.get() > 0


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
    kept = b.empty((4, limit), boxes.dtype)
    keys, waiting = b.empty([count], scores.dtype), b.empty([count], "int64")
    with b.serial() as code:
        # Its root is its least entry. With scores and positions negated, that is the first best.
        heap = Heap(code.program, code.memory(keys), code.memory(waiting), 0, largest=True)
        total, allowed = code.variable(0), code.let(allowed)
        with code.each((batch, classes)) as (image, kind):
            left, taken = code.variable(0), code.variable(0)
            with code.loop(count) as box:
                score = code.let(scores[image, kind, box])
                with code.when(True if threshold is None else score > threshold):
                    code.store(keys, left.get(), -score)
                    code.store(waiting, left.get(), -box)
                    left.add(1)
            with code.loop(left.get()) as step:
                place = code.let(left.get() - 1 - step).expression
                heap.sink(heap.get(place), place, left.get().expression)
            with code.as_long_as((left.get() > 0) & (taken.get() < limit)):
                box = code.let(-waiting[0])
                left.add(-1)
                heap.sink(heap.get(left.get().expression), 0, left.get().expression)
                own = [code.let(corners[image, box, n // 2, n % 2]) for n in range(4)]
                with code.when(s.negate(_is_covered(code, own, kept, taken.get(), allowed))):
                    for column, value in enumerate((image, kind, box)):
                        code.store(selected, (total.get(), column), value)
                    for corner, value in enumerate(own):
                        code.store(kept, (corner, taken.get()), value)
                    total.add(1)
                    taken.add(1)
        code.store(found, (), total.get())
    return b.view(selected, (found[()], 3))
