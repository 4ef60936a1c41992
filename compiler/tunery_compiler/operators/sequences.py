"""Sequences of tensors, as exporters write for lists.

One stays a list while its length and the positions are known, and is packed from then on.
"""

from dataclasses import dataclass

from tunery_compiler.operators.axes import axis_of, from_end, replaced
from tunery_compiler.operators.cutting import concatenate, parts_of
from tunery_compiler.operators.registry import converts, type_named
from tunery_compiler.tensors import packed
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import MOST_OPERANDS, Builder
from tunery_compiler.tensors.packed import Packed
from tunery_compiler.tensors.scalars import Size
from tunery_compiler.tensors.tensor import Tensor


@dataclass(frozen=True)
class Listed:
    tensors: list[Tensor]
    dtype: str


Items = Listed | Packed


def as_packed(b: Builder, sequence: Items) -> Packed:
    if isinstance(sequence, Packed):
        return sequence
    return packed.pack(b, sequence.tensors, sequence.dtype)


def _length(sequence: Items) -> Size:
    return len(sequence.tensors) if isinstance(sequence, Listed) else sequence.length[()]


def _position(b: Builder, sequence: Items, position: Tensor | None, past_end: bool = False) -> Size:
    """By default the last."""
    count = _length(sequence)
    place = position.number() if position else count - 1 + past_end
    b.require(s.is_within(place, -count, count + past_end), "the position is outside the sequence")
    return from_end(place, count) if position else place


@converts("SequenceEmpty")
def empty(b: Builder, dtype: int = 1) -> Listed:
    return Listed([], type_named(dtype))


@converts("SequenceConstruct")
def construct(b: Builder, *tensors: Tensor) -> Listed:
    return Listed(list(tensors), tensors[0].dtype)


@converts("SequenceLength")
def length(b: Builder, sequence: Items) -> Tensor:
    return (
        b.constant(_length(sequence), "int64") if isinstance(sequence, Listed) else sequence.length
    )


@converts("SequenceAt")
def at(b: Builder, sequence: Items, position: Tensor) -> Tensor:
    place = _position(b, sequence, position)
    if isinstance(sequence, Listed) and s.is_known(place):
        return sequence.tensors[place]
    return packed.element(b, as_packed(b, sequence), place)


@converts("SequenceInsert")
def insert(b: Builder, sequence: Items, tensor: Tensor, position: Tensor | None = None) -> Items:
    place = _position(b, sequence, position, past_end=True)
    if isinstance(sequence, Listed) and s.is_known(place):
        tensors = sequence.tensors
        return Listed([*tensors[:place], tensor, *tensors[place:]], sequence.dtype)
    return packed.inserted(b, as_packed(b, sequence), tensor, place)


@converts("SequenceErase")
def erase(b: Builder, sequence: Items, position: Tensor | None = None) -> Items:
    place = _position(b, sequence, position)
    if isinstance(sequence, Listed) and s.is_known(place):
        return Listed(list(replaced(sequence.tensors, place)), sequence.dtype)
    return packed.erased(b, as_packed(b, sequence), place)


@converts("ConcatFromSequence")
def join(b: Builder, sequence: Items, axis: int, new_axis: int = 0) -> Tensor:
    b.require(_length(sequence) > 0, "the sequence is empty")
    if isinstance(sequence, Packed):
        axis = axis_of(b, axis, packed.rank_of(b, sequence) + bool(new_axis))
        return packed.joined(b, sequence, axis, bool(new_axis))
    parts = sequence.tensors
    if new_axis:
        axis = axis_of(b, axis, parts[0].rank + 1)
        parts = [t.reshape((*t.shape[:axis], 1, *t.shape[axis:])) for t in parts]
    return concatenate(b, *parts, axis=axis)


@converts("SplitToSequence")
def split(
    b: Builder, data: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> Items:
    axis, keeps = axis_of(b, axis, data.rank), bool(split or keepdims)
    total = data.shape[axis]
    if sizes := split if split and split.rank else None:
        b.require(sizes.rank == 1, "the parts' sizes are not a list")
        b.require_within(sizes, 0, total + 1, "a part's size")
        count = sizes.size
    else:
        (size,) = b.fixed(s.minimum(split.number(), total + 1) if split else 1)
        b.require(size > 0, "the parts' size is not positive")
        (count,) = b.fixed(s.ceil_divide(total, s.maximum(size, 1)))

    def size_of(part: Size) -> Size:
        return s.cast(sizes[part], "int64") if sizes else s.minimum(size, total - part * size)

    if not s.is_known(count) or count > MOST_OPERANDS:  # A list costs a kernel for each part.
        return packed.split(b, data, axis, count, size_of, keeps)
    parts = parts_of(b, data, axis, sizes.numbers() if sizes else [*map(size_of, range(count))])
    return Listed([t if keeps else t.reshape(replaced(t.shape, axis)) for t in parts], data.dtype)
