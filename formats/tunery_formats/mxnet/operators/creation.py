"""Tensors that depend on no data, at most on a shape."""

import math

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call
from tunery_formats.mxnet.operators.registry import operator
from tunery_formats.mxnet.sizes import Size, product


def _filled(call: Call, value: float) -> Tensor:
    shape = [size if size > 0 else call.unknown_size() for size in call.integers("shape")]
    # `_zeros_without_dtype` writes -1.
    dtype = "float32" if call.text("dtype", "-1") == "-1" else call.dtype()
    return call.graph.full(shape, value, dtype)


@operator("_zeros", "_zeros_without_dtype")
def zeros(call: Call) -> Tensor:
    return _filled(call, 0)


@operator("_ones")
def ones(call: Call) -> Tensor:
    return _filled(call, 1)


@operator("_full")
def full(call: Call) -> Tensor:
    return _filled(call, call.number("value"))


@operator("zeros_like")
def zeros_like(call: Call, data: Tensor) -> Tensor:
    return call.graph.full(data.shape, 0, data.dtype)


@operator("ones_like")
def ones_like(call: Call, data: Tensor) -> Tensor:
    return call.graph.full(data.shape, 1, data.dtype)


def _steps(call: Call, count: Size, start: float) -> Tensor:
    """`count` numbers, in which each step is repeated as the call says."""
    repeat = call.integer("repeat", 1)
    if repeat < 1:
        raise ValueError(f"it cannot repeat {repeat} times")
    steps = call.graph.positions(count) / repeat if repeat > 1 else call.graph.positions(count)
    return steps.cast("float64") * call.number("step", 1.0) + start


@operator("_arange")
def arange(call: Call) -> Tensor:
    start = call.number("start", 0.0)
    count: Size
    if call.has("stop"):
        count = math.ceil((call.number("stop") - start) / call.number("step", 1.0))
    elif call.flag("infer_range"):
        count = call.unknown_size()
    else:
        start, count = 0, math.ceil(start / call.number("step", 1.0))
    return _steps(call, count * call.integer("repeat", 1), start).cast(call.dtype("float32"))


@operator("_contrib_arange_like")
def arange_like(call: Call, data: Tensor) -> Tensor:
    shape = (data.shape[data.axis(call.integer("axis"))],) if call.has("axis") else data.shape
    steps = _steps(call, product(shape), call.number("start", 0.0))
    return steps.cast(data.dtype).reshape(*shape)


@operator("shape_array")
def shape_array(call: Call, data: Tensor) -> Tensor:
    return call.graph.sizes(data.shape)


@operator("size_array")
def size_array(call: Call, data: Tensor) -> Tensor:
    return call.graph.sizes([product(data.shape)])
