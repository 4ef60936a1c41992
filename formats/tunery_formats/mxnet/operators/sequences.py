"""Batches of sequences that differ in length."""

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, expect_shape
from tunery_formats.mxnet.operators.indexing import within
from tunery_formats.mxnet.operators.registry import operator


def _time_axis(call: Call) -> int:
    return int(call.choice("axis", "0", "1", default="0"))


def _lengths(call: Call, data: Tensor, lengths: Tensor | None) -> Tensor | None:
    """Shaped to broadcast against the data."""
    if not call.flag("use_sequence_length"):
        return None
    if lengths is None:
        raise ValueError("it lacks its lengths")
    batch_axis = data.axis(1 - _time_axis(call))
    expect_shape(lengths, "lengths", data.shape[batch_axis])
    return lengths.cast("int64").along(batch_axis, data.rank)


def _times(call: Call, data: Tensor) -> Tensor:
    axis = _time_axis(call)
    return call.graph.positions(data.shape[axis]).along(axis, data.rank)


@operator("SequenceMask")
def sequence_mask(call: Call, data: Tensor, lengths: Tensor | None = None) -> Tensor:
    ends = _lengths(call, data, lengths)
    return (_times(call, data) < ends).where(data, call.number("value", 0.0)) if ends else data


@operator("SequenceLast")
def sequence_last(call: Call, data: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis, ends = _time_axis(call), _lengths(call, data, lengths)
    if ends is None:
        return data.slice(axis, -1, None).squeeze(axis)
    last = within(ends - 1, data.shape[axis])
    positions = last.expand(*data.shape[:axis], 1, *data.shape[axis + 1 :])
    return data.apply("GatherElements", positions, axis=axis).squeeze(axis)


@operator("SequenceReverse")
def sequence_reverse(call: Call, data: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis, ends = _time_axis(call), _lengths(call, data, lengths)
    if ends is None:
        return data.slice(axis, None, None, -1)
    times = _times(call, data)
    positions = within((times < ends).where(ends - 1 - times, times), data.shape[axis])
    return data.apply("GatherElements", positions.expand(*data.shape), axis=axis)
