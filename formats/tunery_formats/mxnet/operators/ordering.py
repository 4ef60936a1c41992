"""Sorting, and finding the largest and the smallest. MXNet gives positions as floats."""

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call
from tunery_formats.mxnet.operators.registry import numbered, operator
from tunery_formats.mxnet.sizes import Size


def best(data: Tensor, count: Size, axis: int, largest: bool = True) -> list[Tensor]:
    """The values and their positions. Among equal values the earlier comes first."""
    results = data.apply_all("TopK", 2, data.graph.sizes([count]), axis=axis, largest=int(largest))
    return [each.known_as(*data.shape[:axis], count, *data.shape[axis + 1 :]) for each in results]


def _ranked(call: Call, data: Tensor, count: int, ascending: bool) -> list[Tensor]:
    if call.is_none("axis"):
        data = data.reshape(-1)
    axis = data.axis(call.integer("axis", -1))
    kept = count if count > 0 else data.shape[axis]
    return best(data, kept, axis, largest=not call.flag("is_ascend", ascending))


def _name_of_topk(call: Call, index: int) -> str:
    has_one = call.text("ret_typ", "indices") in ("indices", "mask")
    return "output" if has_one else numbered(call, index)


@operator("topk", name_output=_name_of_topk)
def topk(call: Call, data: Tensor) -> list[Tensor]:
    kind = call.choice("ret_typ", "indices", "value", "both", default="indices")
    values, positions = _ranked(call, data, call.integer("k", 1), ascending=False)
    positions = positions.cast(call.dtype("float32"))
    return [positions] if kind == "indices" else [values, positions]


@operator("sort", name_output=numbered)
def sort(call: Call, data: Tensor) -> Tensor:
    return _ranked(call, data, 0, ascending=True)[0]


@operator("argsort")
def argsort(call: Call, data: Tensor) -> Tensor:
    return _ranked(call, data, 0, ascending=True)[1].cast(call.dtype("float32"))


def _position(op_type: str, call: Call, data: Tensor) -> Tensor:
    keeps = call.flag("keepdims")
    if call.has("axis"):
        axis = data.axis(call.integer("axis"))
        return data.apply(op_type, axis=axis, keepdims=int(keeps)).cast(data.dtype)
    position = data.reshape(-1).apply(op_type).cast(data.dtype)
    return position.reshape(*[1] * data.rank) if keeps else position


@operator("argmax")
def argmax(call: Call, data: Tensor) -> Tensor:
    return _position("ArgMax", call, data)


@operator("argmin")
def argmin(call: Call, data: Tensor) -> Tensor:
    return _position("ArgMin", call, data)


@operator("argmax_channel")
def argmax_channel(_: Call, data: Tensor) -> Tensor:
    return data.apply("ArgMax", axis=1, keepdims=0).cast(data.dtype)
