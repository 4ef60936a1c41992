"""Gathering and scattering. Every index is checked before it is used."""

import operator
from collections.abc import Callable

from tunery_compiler.operators.axes import axis_of, from_end, replaced
from tunery_compiler.operators.cutting import part
from tunery_compiler.operators.registry import converts, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor

_Place = Callable[[Index], Index]

_REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "none": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": s.maximum,
    "min": s.minimum,
}
_LOGICAL = {"add": "max", "mul": "min"}


@converts("Gather")
def gather(b: Builder, data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = axis_of(b, axis, data.rank)
    b.require_within(indices, -data.shape[axis], data.shape[axis], "an index")
    return take(b, data, indices, axis)


def take(b: Builder, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """For indices that are known to be in range."""
    end = axis + indices.rank
    return b.compute(
        replaced(data.shape, axis, *indices.shape),
        data.dtype,
        lambda i: data[(*i[:axis], from_end(indices[i[axis:end]], data.shape[axis]), *i[end:])],
    )


def _element_places(b: Builder, data: Tensor, indices: Tensor, axis: int) -> _Place:
    axis = axis_of(b, axis, data.rank)
    b.require(indices.rank == data.rank, "the indices and the data differ in rank")
    fits = (indices.shape[n] <= data.shape[n] for n in range(data.rank) if n != axis)
    b.require(s.all_of(fits), "the indices have a larger shape than the data")
    b.require_within(indices, -data.shape[axis], data.shape[axis], "an index")
    return lambda index: replaced(index, axis, from_end(indices[index], data.shape[axis]))


@converts("GatherElements")
def gather_elements(b: Builder, data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    place = _element_places(b, data, indices, axis)
    return b.compute(indices.shape, data.dtype, lambda index: data[place(index)])


def _slice_places(b: Builder, data: Tensor, indices: Tensor, batch: int) -> tuple[Index, _Place]:
    """The shape of all the slices that `indices` name, and where each element lies in `data`."""
    *outer, depth = indices.shape
    if not s.is_known(depth):
        raise b.unsupported("indices whose length depends on data")
    b.require(batch <= len(outer) and batch + depth <= data.rank, "the indices name too many axes")
    b.require_shape(outer[:batch], data.shape[:batch], "the indices' batch")
    sizes = data.shape[batch : batch + depth]
    indices.share()
    for n, size in enumerate(sizes):
        if indices.data is None:
            column = part(b, indices, len(outer), n, 1)
        else:
            column = b.constant(indices.data[..., n])
        b.require_within(column, -size, size, "an index")

    def place(index: Index) -> Index:
        named = (from_end(indices[(*index[: len(outer)], n)], sizes[n]) for n in range(depth))
        return (*index[:batch], *named, *index[len(outer) :])

    return (*outer, *data.shape[batch + depth :]), place


@converts("GatherND")
def gather_nd(b: Builder, data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    shape, place = _slice_places(b, data, indices, batch_dims)
    return b.compute(shape, data.dtype, lambda index: data[place(index)])


def scattered(
    b: Builder, data: Tensor, updates: Tensor, place: _Place, reduction: str = "none"
) -> Tensor:
    if data.dtype == "bool":
        reduction = _LOGICAL.get(reduction, reduction)
    join, result = option(b, reduction, _REDUCTIONS), b.empty(data.shape, data.dtype)
    with b.serial() as code:
        code.fill(result, data.__getitem__)
        with code.each(updates.shape) as index:
            target = [code.let(position) for position in place(index)]
            code.store(result, target, join(result[target], updates[index]))
    return result


@converts("Scatter", "ScatterElements")
def scatter_elements(
    b: Builder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    b.require_shape(updates.shape, indices.shape, "the update")
    return scattered(b, data, updates, _element_places(b, data, indices, axis), reduction)


@converts("ScatterND")
def scatter_nd(
    b: Builder, data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none"
) -> Tensor:
    shape, place = _slice_places(b, data, indices, 0)
    b.require_shape(updates.shape, shape, "the update")
    return scattered(b, data, updates, place, reduction)


@converts("TensorScatter")
def update_cache(
    b: Builder,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis, wraps = axis_of(b, axis, cache.rank), option(b, mode, {"linear": False, "circular": True})
    b.require(update.rank == cache.rank and axis > 0, "the update or the axis does not fit")
    size, length = cache.shape[axis], update.shape[axis]
    b.require_shape(update.shape, replaced(cache.shape, axis, length), "the update")
    b.require(length <= size, "the update is longer than the cache")
    if starts:
        b.require_shape(starts.shape, cache.shape[:1], "the list of write indices")
        b.require_within(starts, 0, 2**62 if wraps else size - length + 1, "a write index")

    def place(index: Index) -> Index:
        position = index[axis] + (starts[index[0]] if starts else 0)
        return replaced(index, axis, position % s.maximum(size, 1) if wraps else position)

    return scattered(b, cache, update, place)
