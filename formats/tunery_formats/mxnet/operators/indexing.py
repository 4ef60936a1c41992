"""Slices and lookups. MXNet's indices are usually floats, and it clips them to the table."""

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, expect_shape
from tunery_formats.mxnet.operators.registry import AFTER_THE_DATA, operator
from tunery_formats.mxnet.sizes import Size, fixed, typical


@operator("slice", "crop")
def slice_by_bounds(call: Call, data: Tensor) -> Tensor:
    starts, stops = call.optional_integers("begin"), call.optional_integers("end")
    steps = call.optional_integers("step") or [None] * len(starts)
    for axis, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        is_backwards = step is not None and step < 0
        data = data.slice(axis, start, None if is_backwards and stop == -1 else stop, step or 1)
    return data


@operator("slice_axis")
def slice_axis(call: Call, data: Tensor) -> Tensor:
    # Old files have an end of 0 for "all the rest".
    stop = call.optional_integer("end") or None
    return data.slice(call.integer("axis"), call.integer("begin"), stop)


@operator("slice_like")
def slice_like(call: Call, data: Tensor, model: Tensor) -> Tensor:
    for axis in map(data.axis, call.integers("axes", range(data.rank))):
        if typical(model.shape[axis]) > typical(data.shape[axis]):
            raise ValueError(f"axis {axis} is shorter than {model.shape[axis]}")
        data = data.slice(axis, 0, model.shape[axis])
    return data


@operator("reverse", "flip")
def reverse(call: Call, data: Tensor) -> Tensor:
    for axis in call.integers("axis"):
        data = data.slice(axis, None, None, -1)
    return data


def within(indices: Tensor, size: Size, mode: str = "clip") -> Tensor:
    whole = indices.cast("int64")
    return whole.apply("Mod", size) if mode == "wrap" else whole.apply("Clip", 0, size - 1)


@operator("Embedding", "_contrib_SparseEmbedding", weights=AFTER_THE_DATA)
def embedding(call: Call, indices: Tensor, table: Tensor) -> Tensor:
    expect_shape(table, "weight", call.integer("input_dim"), call.integer("output_dim"))
    return table.apply("Gather", within(indices, table.shape[0]))


@operator("take")
def take(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    axis, mode = (
        data.axis(call.integer("axis", 0)),
        call.choice("mode", "clip", "wrap", default="clip"),
    )
    return data.apply("Gather", within(indices, data.shape[axis], mode), axis=axis)


@operator("pick", "choose_element_0index", "batch_take")
def pick(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    axis, mode = (
        data.axis(call.integer("axis", -1)),
        call.choice("mode", "clip", "wrap", default="clip"),
    )
    positions = within(indices, data.shape[axis], mode)
    positions = positions.reshape(*data.shape[:axis], 1, *data.shape[axis + 1 :])
    picked = data.apply("GatherElements", positions, axis=axis)
    return picked if call.flag("keepdims") else picked.squeeze(axis)


@operator("gather_nd")
def gather_nd(_: Call, data: Tensor, indices: Tensor) -> Tensor:
    """The first axis of the indices runs over the data's axes."""
    count = fixed(indices.shape[0], "number of indexed axes")
    if count > data.rank:
        raise ValueError(f"it has indices for {count} axes")
    flat = None
    for axis in range(count):
        part = within(indices.slice(0, axis, axis + 1).squeeze(0), data.shape[axis], "wrap")
        flat = part if flat is None else flat * data.shape[axis] + part
    return data.reshape(-1, *data.shape[count:]).apply("Gather", flat)


@operator("one_hot")
def one_hot(call: Call, indices: Tensor) -> Tensor:
    is_hot = (
        indices.cast("int64")
        .unsqueeze(-1)
        .apply("Equal", call.graph.positions(call.integer("depth")))
    )
    hot = call.graph.full([], call.number("on_value", 1.0), "float64")
    return is_hot.where(hot, call.number("off_value", 0.0)).cast(call.dtype("float32"))
