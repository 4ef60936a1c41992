"""Sequences of tensors, as exporters write for lists. Their lengths must not depend on data."""

from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.cutting import concatenate, parts_of
from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.tensor import Tensor


def _position(b: Builder, position: Tensor | None, count: int, past_end: bool = False) -> int:
    """By default the last."""
    place = position.number() if position else count - 1 + past_end
    if not s.is_known(place):
        raise b.unsupported("a position that depends on data")
    b.require(-count <= place < count + past_end, "the position is outside the sequence")
    return place + count if place < 0 else place


@converts("SequenceConstruct", "SequenceEmpty")
def construct(b: Builder, *tensors: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(tensors)


@converts("SequenceLength")
def length(b: Builder, sequence: list[Tensor]) -> Tensor:
    return b.constant(len(sequence), "int64")


@converts("SequenceAt")
def at(b: Builder, sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(b, position, len(sequence))]


@converts("SequenceInsert")
def insert(
    b: Builder, sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    place = _position(b, position, len(sequence), past_end=True)
    return [*sequence[:place], tensor, *sequence[place:]]


@converts("SequenceErase")
def erase(b: Builder, sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    return list(replaced(sequence, _position(b, position, len(sequence))))


@converts("ConcatFromSequence")
def join(b: Builder, sequence: list[Tensor], axis: int, new_axis: int = 0) -> Tensor:
    b.require(bool(sequence), "the sequence is empty")
    if new_axis:
        axis = axis_of(b, axis, sequence[0].rank + 1)
        sequence = [t.reshape((*t.shape[:axis], 1, *t.shape[axis:])) for t in sequence]
    return concatenate(b, *sequence, axis=axis)


@converts("SplitToSequence")
def split(
    b: Builder, data: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_of(b, axis, data.rank)
    if split and split.rank:
        return parts_of(b, data, axis, split.numbers())
    size, total = split.number() if split else 1, data.shape[axis]
    if not s.is_known(size, total):
        raise b.unsupported("a number of parts that depends on data")
    b.require(size > 0, "the parts' size is not positive")
    parts = parts_of(b, data, axis, [min(size, total - start) for start in range(0, total, size)])
    return parts if split or keepdims else [t.reshape(replaced(t.shape, axis)) for t in parts]
