"""Operators that give the same elements another shape or order."""

import math
from collections.abc import Sequence

from tunery_compiler.operators.axes import axes_of, flags_of, replaced, without
from tunery_compiler.operators.registry import Setting, converts, numbers, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.branches import Result, choose
from tunery_compiler.tensors.builder import MOST_ELEMENTS, Builder
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor


@converts("Reshape")
def reshape(b: Builder, data: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = shape.numbers()
    b.require(s.all_of(size >= -1 for size in sizes), "the new shape has a negative size")
    if not allowzero:
        b.require(s.all_of(n != 0 for n in sizes[data.rank :]), "a 0 names an axis that is missing")
        kept = zip(sizes, data.shape, strict=False)
        sizes[: data.rank] = [s.where(size == 0, old, size) for size, old in kept]
    open_sizes = s.count_of(size == -1 for size in sizes)
    others = math.prod(s.where(size == -1, 1, size) for size in sizes)
    b.require((open_sizes == 0) | ((open_sizes == 1) & (others > 0)), "a -1 leaves the shape open")
    return data.reshape([s.where(n == -1, data.size // s.maximum(others, 1), n) for n in sizes])


@converts("Flatten")
def flatten(b: Builder, data: Tensor, axis: int = 1) -> Tensor:
    return data.reshape((math.prod(data.shape[:axis]), math.prod(data.shape[axis:])))


@converts("Squeeze")
def squeeze(b: Builder, data: Tensor, axes: Setting = None) -> Result:
    if not (named := numbers(axes)):
        return _without_ones(b, data, 0, ())
    dropped = axes_of(b, named, data.rank, distinct=False)
    b.require(s.all_of(s.pick(data.shape, axis) == 1 for axis in dropped), "a size is not 1")
    return data.reshape(without(b, data.shape, dropped))


def _without_ones(b: Builder, data: Tensor, axis: int, kept: Index) -> Result:
    """`kept` are the sizes that stay, of those before `axis`."""
    if axis == data.rank:
        return data.reshape(kept)
    size = data.shape[axis]
    if s.is_known(size):
        return _without_ones(b, data, axis + 1, kept if size == 1 else (*kept, size))
    data.stored()
    stays = size != 1, lambda: [_without_ones(b, data, axis + 1, (*kept, size))]
    goes = size == 1, lambda: [_without_ones(b, data, axis + 1, kept)]
    return choose(b, [stays, goes])[0]


@converts("Unsqueeze")
def unsqueeze(b: Builder, data: Tensor, axes: Setting) -> Tensor:
    named = numbers(axes)
    rank = data.rank + len(named)
    flags, sizes = flags_of(axes_of(b, named, rank), rank), (*data.shape, 1)
    return data.reshape(
        [s.where(flags[n], 1, s.pick(sizes, n - s.count_of(flags[:n]))) for n in range(rank)]
    )


@converts("Transpose")
def transpose(b: Builder, data: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    order = range(data.rank)[::-1] if perm is None else perm
    b.require(sorted(order) == list(range(data.rank)), "the order does not name each axis once")
    return data.transpose(order)


@converts("Expand")
def expand(b: Builder, data: Tensor, shape: Tensor) -> Tensor:
    return b.compute(b.broadcast(data.shape, b.measured(shape.numbers())), data.dtype, data.at)


@converts("Tile")
def tile(b: Builder, data: Tensor, repeats: Tensor) -> Tensor:
    b.require_shape(repeats.shape, [data.rank], "the list of repeats")
    counts = repeats.numbers()
    b.require(
        s.all_of(s.is_within(n, 0, MOST_ELEMENTS) for n in counts), "a repeat is out of range"
    )
    shape = [size * count for size, count in zip(data.shape, counts, strict=True)]
    return b.compute(
        shape, data.dtype, lambda i: data[[n % size for n, size in zip(i, data.shape, strict=True)]]
    )


@converts("DepthToSpace")
def depth_to_space(b: Builder, data: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = data.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    forms = {
        "DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = option(b, mode, forms)
    moved = data.reshape((batch, *parts, height, width)).transpose(order)
    return moved.reshape((batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(b: Builder, data: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = data.shape
    height, width = height // blocksize, width // blocksize
    order = option(b, mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    moved = data.reshape((batch, channels, height, blocksize, width, blocksize)).transpose(order)
    return moved.reshape((batch, channels * blocksize**2, height, width))


@converts("ReverseSequence")
def reverse_sequence(
    b: Builder, data: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch_axis, time_axis = axes_of(b, (batch_axis, time_axis), data.rank)
    b.require_shape(lengths.shape, [data.shape[batch_axis]], "the list of lengths")
    b.require_within(lengths, 0, data.shape[time_axis] + 1, "a length")

    def element(index: Index) -> Value:
        time, length = index[time_axis], s.cast(lengths[index[batch_axis]], "int64")
        return data[replaced(index, time_axis, s.where(time < length, length - 1 - time, time))]

    return b.compute(data.shape, data.dtype, element)
