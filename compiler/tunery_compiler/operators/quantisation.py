"""Quantised operators. Products are summed exactly, in int32."""

from typing import Any

from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.convolution import SLIDING, convolve
from tunery_compiler.operators.products import matmul
from tunery_compiler.operators.reductions import reduced
from tunery_compiler.operators.registry import converts, type_named
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import MAXIMUM, MINIMUM
from tunery_compiler.tensors.scalars import Value
from tunery_compiler.tensors.tensor import Tensor

_CONVOLUTION = (*SLIDING, "group", "kernel_shape")


def _spread(b: Builder, values: Tensor, data: Tensor, axis: int, block: int = 0) -> Tensor:
    """Scales or zero points, in a shape that broadcasts to that of `data`."""
    if s.is_same(values.size, 1) and (values.rank < 2 or not block):
        return values.reshape(())
    axis = axis_of(b, axis, data.rank)
    if not block:
        if values.rank > 1:
            return values
        b.require_shape(values.shape, [data.shape[axis]], "a scale or zero point")
        return values.reshape((values.size, *[1] * (data.rank - 1 - axis)))
    blocks = s.ceil_divide(data.shape[axis], block)
    b.require_shape(values.shape, replaced(data.shape, axis, blocks), "a scale or zero point")
    return b.compute(
        data.shape, values.dtype, lambda i: values[replaced(i, axis, i[axis] // block)]
    )


def _centred(b: Builder, data: Tensor, zero: Tensor | None, axis: int, block: int = 0) -> Tensor:
    if zero is None:
        return data.astype("int32")
    offsets = _spread(b, zero, data, axis, block).astype("int32")
    return b.map(lambda x, y: x - y, data.astype("int32"), offsets)


def _rounded(b: Builder, steps: Tensor, zero: Tensor) -> Tensor:
    low, high = s.limits(zero.dtype)

    def nearest(x: Value, offset: Value) -> Value:
        value = s.rounded(x) + s.cast(offset, steps.dtype)
        return s.cast(s.function("min")(s.function("max")(value, low), high), "int32")

    return b.map(nearest, steps, zero, dtype=zero.dtype)


@converts("QuantizeLinear")
def quantise(
    b: Builder,
    data: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    """The division is in float32, whatever `precision`. `saturate` concerns only 8-bit floats."""
    zero = zero or b.constant(0, type_named(output_dtype) if output_dtype else "uint8")
    scale, zero = (_spread(b, each, data, axis, block_size) for each in (scale, zero))
    steps = b.map(lambda x, y: x / y, data.astype("float32"), scale.astype("float32"))
    return _rounded(b, steps, zero)


@converts("DequantizeLinear")
def dequantise(
    b: Builder,
    data: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _centred(b, data, zero, axis, block_size).astype("float32")
    factor = _spread(b, scale, data, axis, block_size).astype("float32")
    dtype = type_named(output_dtype) if output_dtype else scale.dtype
    return b.map(lambda x, y: x * y, steps, factor, dtype=dtype)


@converts("DynamicQuantizeLinear")
def quantise_dynamically(b: Builder, data: Tensor) -> tuple[Tensor, ...]:
    data.share()
    low, high = (reduced(b, c, data, range(data.rank)).reshape(()) for c in (MINIMUM, MAXIMUM))
    scale, zero = b.empty((), "float32"), b.empty((), "uint8")
    with b.serial() as code:  # TVM would turn the division by 255 into a product.
        least = code.let(s.minimum(low[()], 0.0))
        span = code.let(s.maximum(high[()], 0.0) - least)
        code.store(scale, (), s.where(span == 0, 1.0, span / 255))
        code.store(zero, (), s.whole(s.rounded(-least / scale[()]), 255))
    return quantise(b, data, scale, zero), scale, zero


@converts("MatMulInteger")
def multiply_integers(
    b: Builder,
    left: Tensor,
    right: Tensor,
    left_zero: Tensor | None = None,
    right_zero: Tensor | None = None,
) -> Tensor:
    return matmul(b, _centred(b, left, left_zero, -2), _centred(b, right, right_zero, -1))


@converts("ConvInteger", also=_CONVOLUTION)
def convolve_integers(
    b: Builder,
    data: Tensor,
    weights: Tensor,
    data_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    sides = _centred(b, data, data_zero, 1), _centred(b, weights, weights_zero, 0)
    return convolve(b, *sides, **settings)


def _requantised(b: Builder, sums: Tensor, scales: list[Tensor], zero: Tensor) -> Tensor:
    factor = b.map(lambda x, y, z: x * y / z, *(scale.astype("float32") for scale in scales))
    return _rounded(b, b.map(lambda x, y: x * y, sums.astype("float32"), factor), zero)


@converts("QLinearMatMul")
def multiply_quantised(b: Builder, *inputs: Tensor) -> Tensor:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    sums = multiply_integers(b, left, right, left_zero, right_zero)
    pairs = (left_scale, -2), (right_scale, -1), (scale, -2)
    scales = [_spread(b, each, sums, axis) for each, axis in pairs]
    return _requantised(b, sums, scales, _spread(b, zero, sums, -2))


@converts("QLinearConv", also=_CONVOLUTION)
def convolve_quantised(b: Builder, *inputs: Tensor, **settings: Any) -> Tensor:
    data, data_scale, data_zero, weights, weights_scale, weights_zero, scale, zero, *bias = inputs
    settings["bias"] = bias[0] if bias else None
    sums = convolve_integers(b, data, weights, data_zero, weights_zero, **settings)
    scales = [_spread(b, each, sums, 1) for each in (data_scale, weights_scale, scale)]
    return _requantised(b, sums, scales, _spread(b, zero, sums, 1))
