"""Convolutions, dense layers and pooling."""

import functools
import math

import numpy as np

from tunery_formats.mxnet.builder import Tensor, integers
from tunery_formats.mxnet.operators.call import Call, Unsupported, expect_rank, expect_shape
from tunery_formats.mxnet.operators.registry import AFTER_THE_DATA, operator
from tunery_formats.mxnet.sizes import Open, Size, check_table_size, fixed, product, typical

_CHANNELS_FIRST, _CHANNELS_LAST = ("NCW", "NCHW", "NCDHW"), ("NWC", "NHWC", "NDHWC")


def _is_channels_last(call: Call) -> bool:
    layout = call.choice("layout", *_CHANNELS_FIRST, *_CHANNELS_LAST, default="NCHW")
    return layout in _CHANNELS_LAST


def _window(call: Call, data: Tensor) -> tuple[list[int], list[int], list[int], list[int]]:
    """The kernel, strides, dilations and padding."""
    kernel = call.integers("kernel")
    expect_rank(data, len(kernel) + 2)
    strides, dilations = (call.integers(name, [1] * len(kernel)) for name in ("stride", "dilate"))
    pads = call.integers("pad", [])
    pads = pads if any(pads) else [0] * len(kernel)  # "Same" pooling has three zeros for one axis.
    if not len(kernel) == len(strides) == len(dilations) == len(pads) > 0:
        raise ValueError("its kernel, stride and pad differ in length")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its window is impossible")
    return kernel, strides, dilations, pads


def _bias(call: Call, bias: Tensor | None, size: int, no_bias: bool = False) -> Tensor | None:
    if call.flag("no_bias", no_bias):
        return None
    if bias is None:
        raise ValueError("it lacks its bias")
    return bias.reshape(size)


@operator("Convolution", "Convolution_v1", weights=AFTER_THE_DATA)
def convolution(call: Call, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_channels_last(call):
        data, weight = data.move_axis(-1, 1), weight.move_axis(-1, 1)
    kernel, strides, dilations, pads = _window(call, data)
    filters, groups = call.integer("num_filter"), call.integer("num_group", 1)
    if typical(data.shape[1]) != typical(weight.shape[1] * groups) or filters % groups:
        raise ValueError(f"it needs {weight.shape[1] * groups} channels, not {data.shape[1]}")
    expect_shape(weight, "weight", filters, weight.shape[1], *kernel)
    for size, extent, dilation, pad in zip(data.shape[2:], kernel, dilations, pads, strict=True):
        _check_room(size + 2 * pad, (extent - 1) * dilation + 1)
    result = data.apply(
        "Conv",
        weight,
        _bias(call, bias, filters),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads * 2,
        group=groups,
    )
    return result.move_axis(1, -1) if _is_channels_last(call) else result


def _check_room(size: Size, window: int) -> None:
    if window > typical(size):
        raise ValueError(f"its window of {window} does not fit into {size}")


@operator("Deconvolution", weights=AFTER_THE_DATA)
def deconvolution(call: Call, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_channels_last(call):
        data, weight = data.move_axis(-1, 1), weight.move_axis(-1, 1)
    kernel, strides, dilations, pads = _window(call, data)
    filters, groups = call.integer("num_filter"), call.integer("num_group", 1)
    expect_shape(weight, "weight", data.shape[1], filters // groups, *kernel)
    extra = call.integers("adj", [0] * len(kernel))
    if any(target := call.integers("target_shape", [])):
        sizes = [fixed(size, "size beside its target_shape") for size in data.shape[2:]]
        axes = zip(sizes, kernel, strides, dilations, target, strict=True)
        excess = [s * (size - 1) + (k - 1) * d + 1 - wanted for size, k, s, d, wanted in axes]
        pads, extra = [(n + 1) // 2 for n in excess], [n % 2 for n in excess]
    result = data.apply(
        "ConvTranspose",
        weight,
        _bias(call, bias, filters, no_bias=True),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads * 2,
        output_padding=extra,
        group=groups,
    )
    return result.move_axis(1, -1) if _is_channels_last(call) else result


@operator("FullyConnected", weights=AFTER_THE_DATA)
def fully_connected(call: Call, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if call.flag("flatten", True):
        data = data.reshape(data.shape[0], product(data.shape[1:]))
    units = call.integer("num_hidden")
    expect_shape(weight, "weight", units, data.shape[-1])
    result = data.apply("MatMul", weight.transpose(1, 0))
    bias = _bias(call, bias, units)
    return result + bias if bias else result


@operator("Pooling", "Pooling_v1")
def pooling(call: Call, data: Tensor) -> Tensor:
    expect_rank(data, 3, 4, 5)
    if _is_channels_last(call):
        data = data.move_axis(-1, 1)
    kind = call.choice("pool_type", "max", "avg", "sum", "lp", default="max")
    if kind == "lp":
        power = call.integer("p_value")
        if power not in (1, 2, 3):
            raise Unsupported(f"p_value={power}")
        sums = _pool(call, functools.reduce(Tensor.__mul__, [data] * power), "sum")
        result = sums.apply("Sign") * sums.apply("Abs").apply("Pow", 1 / power)
    else:
        result = _pool(call, data, kind)
    return result.move_axis(1, -1) if _is_channels_last(call) else result


def _pool(call: Call, data: Tensor, kind: str) -> Tensor:
    sizes = data.shape[2:]
    if call.flag("global_pool"):
        result = data.apply("GlobalMaxPool" if kind == "max" else "GlobalAveragePool")
        return result * product(sizes) if kind == "sum" else result
    kernel, strides, _, before = _window(call, data)
    axes = list(zip(sizes, kernel, strides, before, strict=True))
    convention = call.choice("pooling_convention", "valid", "full", "same", default="valid")
    after = [_padding_after(convention, *axis) for axis in axes]
    counts_padding = call.flag("count_include_pad", True)
    window = {"kernel_shape": kernel, "strides": strides}
    pads = before + after
    # ONNX has no window of padding alone. MXNet has.
    if any(pad >= extent for pad, extent in zip(pads, kernel * 2, strict=True)):
        filler = float(np.finfo(data.dtype).min) if kind == "max" else 0
        data = data.apply("Pad", integers([0, 0, *before, 0, 0, *after]), filler)
        pads = [0] * len(pads)
    elif kind == "avg" and not (counts_padding and any(before)):
        return data.apply("AveragePool", pads=pads, **window)
    if kind == "max":
        return data.apply("MaxPool", pads=pads, **window)
    means = data.apply("AveragePool", pads=pads, count_include_pad=1, **window)
    if kind == "sum":
        return means * math.prod(kernel)
    if counts_padding and pads == before * 2:
        return means
    check_table_size(means.shape[2:])
    shares = (
        _counted_shares(call, means.shape[2 + n], *axis).along(n, len(axes))
        for n, axis in enumerate(axes)
    )
    return means / functools.reduce(Tensor.__mul__, shares).cast(data.dtype)


def _padding_after(convention: str, size: Size, kernel: int, stride: int, pad: int) -> int:
    """For an open size it is the most that any needs, which gives no size a window too many."""
    if convention == "same":
        if isinstance(size, Open):
            return pad + kernel - 1
        return max((-(-(size + 2 * pad) // stride) - 1) * stride + kernel - size - pad, 0)
    _check_room(size + 2 * pad, kernel)
    if convention == "valid":
        return pad
    return pad + (stride - 1 if isinstance(size, Open) else -(size + 2 * pad - kernel) % stride)


def _counted_shares(
    call: Call, outputs: Size, size: Size, kernel: int, stride: int, pad: int
) -> Tensor:
    """How much of each window MXNet divides by. What juts out past the padding never counts."""
    starts = call.graph.positions(outputs) * stride - pad
    bounds = (-pad, size + pad) if call.flag("count_include_pad", True) else (0, size)
    counted = (starts + kernel).apply("Clip", *bounds) - starts.apply("Clip", *bounds)
    return counted.cast("float64") / kernel
