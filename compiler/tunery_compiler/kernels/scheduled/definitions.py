"""Each workload as tensor expressions, for schedules to start from.

The result's block has the operator's name. The block `epilogue` follows, if there is one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from tunery_compiler.tir.program import Expr, cast, splat
from tunery_compiler.tir.sums import Sums, widened
from tunery_compiler.workloads import (
    Attention,
    Axis,
    Concatenate,
    Conv,
    Dense,
    MatMul,
    Normalise,
    Pool,
    Rotary,
    Softmax,
    Transpose,
    View,
    Windowed,
    Workload,
)
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.epilogue import operand_name
from tunery_compiler.workloads.signature import fixed

Tensor = Any


def define(workload: Workload, sums: Sums, dtype: str, as_product: bool = False) -> list[Tensor]:
    """The inputs, the weights if there are any, and the result before the epilogue.

    It computes in `dtype`. `as_product` makes a convolution of one group a product of its patches
    and its weights, and gives the products of attention plain tensors as their operands.
    """
    signature = workload.signature
    arguments = [
        te.placeholder(t.shape, t.dtype, f"input{n}") for n, t in enumerate(signature.inputs)
    ]
    for weights in signature.constants:
        matrix = math.prod(weights.shape[:-1]), weights.shape[-1]
        arguments.append(
            te.placeholder(matrix if as_product else weights.shape, weights.dtype, "weights")
        )
    operands = [_widened(each, dtype) for each in arguments]
    if as_product and isinstance(workload, Conv):
        return [*arguments, _conv_as_product(workload, sums, *operands)]
    if as_product and isinstance(workload, Attention):
        return [*arguments, _attention(workload, sums, *operands, gathers=True)]
    return [*arguments, _result(workload, sums, *operands)]


def with_epilogue(workload: Workload, result: Tensor) -> list[Tensor]:
    """The epilogue's operands, and the output."""
    epilogue, dtypes = workload.epilogue, workload.dtypes
    if not epilogue.steps and dtypes.outputs == str(result.dtype):
        return [result]
    operands = [
        te.placeholder(shape, dtypes.operands, operand_name(n))
        for n, shape in enumerate(epilogue.operand_shapes(result.shape))
    ]

    def element(*at: Expr) -> Expr:
        values = [cast("float32", operand(*at[-operand.ndim :])) for operand in operands]
        return cast(dtypes.outputs, epilogue.on_scalars(cast("float32", result(*at)), values))

    return [*operands, te.compute(result.shape, element, "epilogue")]


def _widened(tensor: Tensor, dtype: str) -> Tensor:
    if str(tensor.dtype) == dtype:
        return tensor
    return te.compute(tensor.shape, lambda *at: cast(dtype, tensor(*at)), f"wide_{tensor.op.name}")


@functools.singledispatch
def _result(work: Workload, sums: Sums, *arguments: Tensor) -> Tensor:
    raise NotImplementedError(work.operator)


def _output(work: Workload, element: Callable[..., Expr]) -> Tensor:
    return te.compute(work.output_shape, element, work.operator)


def _across(size: Dim, name: str) -> Any:
    return te.reduce_axis((0, size), name)


@_result.register
def _dense(work: Dense, sums: Sums, left: Tensor, weights: Tensor) -> Tensor:
    k = _across(work.depth, "depth")
    return _output(work, lambda row, column: te.sum(left[row, k] * weights[k, column], k))


@_result.register
def _matmul(work: MatMul, sums: Sums, left: Tensor, right: Tensor) -> Tensor:
    k = _across(work.depth, "depth")
    return _output(work, lambda n, row, column: te.sum(left[n, row, k] * right[n, k, column], k))


@_result.register
def _transpose(work: Transpose, sums: Sums, source: Tensor) -> Tensor:
    return _output(work, lambda n, row, column: source[n, column, row])


@_result.register
def _concatenate(work: Concatenate, sums: Sums, *parts: Tensor) -> Tensor:
    def element(row: Expr, channel: Expr) -> Expr:
        value, end = parts[0][row, channel], work.widths[0]
        for part, width in zip(parts[1:], work.widths[1:], strict=True):
            value = tirx.if_then_else(channel >= end, part[row, channel - end], value)
            end += width
        return value

    return _output(work, element)


def _powers_and_totals(scores: Tensor, sums: Sums) -> tuple[Tensor, Callable[..., Expr]]:
    (*rows, length), k = scores.shape, _across(scores.shape[-1], "along")
    peaks = te.compute(rows, lambda *row: te.max(scores(*row, k), k), "peaks")
    powers = te.compute(scores.shape, lambda *at: te.exp(scores(*at) - peaks(*at[:-1])), "powers")
    totals = sums.of(powers, rows, {"along": int(length)}, "totals")
    return powers, lambda *row: cast("float32", totals(*row))


@_result.register
def _softmax(work: Softmax, sums: Sums, scores: Tensor) -> Tensor:
    powers, totals = _powers_and_totals(scores, sums)
    return _output(work, lambda row, channel: powers[row, channel] / totals(row))


def _centred(source: Tensor, sums: Sums) -> Tensor:
    """Exactly 0 on a flat row, and precise on one that lies far from zero."""
    rows, count = source.shape[0], int(source.shape[1])

    def term(row: Expr, channel: Expr) -> Expr:
        if sums.float64 == "fast":
            return widened(source(row, channel))
        return source(row, channel) + source(row, 0) * -1.0  # TVM would regroup a difference.

    def element(row: Expr, channel: Expr) -> Expr:
        value, mean = term(row, channel), totals(row) / float(count)
        return cast("float32", value - cast(str(value.ty.dtype), mean))

    totals = sums.of(term, [rows], {"along": count}, "sums")
    return te.compute(source.shape, element, "centred")


@_result.register
def _normalise(work: Normalise, sums: Sums, source: Tensor) -> Tensor:
    rows, (count,) = _centred(source, sums) if work.centres else source, fixed([work.channels])
    squares = sums.of(lambda *at: rows(*at) * rows(*at), [work.rows], {"along": count}, "squares")

    def element(row: Expr, channel: Expr) -> Expr:
        variance = cast("float32", squares(row)) / float(count)
        return rows(row, channel) / te.sqrt(variance + work.epsilon)

    return _output(work, element)


@_result.register
def _attention(work: Attention, sums: Sums, *inputs: Tensor, gathers: bool = False) -> Tensor:
    def read(number: int, at: Sequence[Expr]) -> Expr:
        return _through(inputs[number], work.views[number], at)

    def operand(number: int, *sizes: Dim) -> Callable[..., Expr]:
        def at(*place: Expr) -> Expr:
            return read(number, place)

        return te.compute((*work.batch, *sizes), at, f"operand{number}") if gathers else at

    queries, keys = operand(0, work.queries, work.depth), operand(1, work.keys, work.depth)
    values = operand(2, work.keys, work.columns)

    def product(*at: Expr) -> Expr:
        (*head, query, key), k = at, _across(work.depth, "depth")
        return te.sum(queries(*head, query, k) * keys(*head, key, k), k)

    def score(*at: Expr) -> Expr:
        *head, query, key = at
        masks = [read(number, [*head, key, query]) for number in range(3, len(inputs))]
        return work.masked(tirx.Select, tirx.tanh, products(*at) * work.scale, masks)

    def share(*at: Expr) -> Expr:
        total = totals(*at[:-1])
        value = powers(*at) / total
        return tirx.Select(total > 0.0, value, splat(0, 1)) if work.zeroes_nan else value

    def element(*stored: Expr) -> Expr:
        *head, query, column = (stored[order.index(axis)] for axis in range(len(order)))
        key = _across(work.keys, "key")
        return te.sum(shares(*head, query, key) * values(*head, key, column), key)

    by_head, strides = (*work.batch, work.queries, work.columns), fixed(work.output.strides)
    order = sorted(range(len(by_head)), key=lambda axis: -strides[axis])  # In memory.
    products = te.compute((*work.batch, work.queries, work.keys), product, "products")
    powers, totals = _powers_and_totals(te.compute(products.shape, score, "scores"), sums)
    shares = te.compute(products.shape, share, "shares")
    return te.compute([by_head[axis] for axis in order], element, work.operator)


@_result.register
def _rotary(work: Rotary, sums: Sums, *inputs: Tensor) -> Tensor:
    def element(*at: Expr) -> Expr:
        (*row, channel), half = at, work.depth // 2
        data, cosines, sines = zip(inputs, work.inputs, strict=True)
        partner = _through(*data, [*row, (channel + half) % work.depth])
        swapped = tirx.Select(channel < half, partner * -1.0, partner)
        return _through(*data, at) * _through(*cosines, at) + swapped * _through(*sines, at)

    return _output(work, element)


def _through(source: Tensor, view: View, at: Sequence[Expr]) -> Expr:
    steps = (index * stride for index, stride in zip(at, view.strides, strict=True))
    return source[sum(steps, view.offset)]


def _padded(work: Windowed, image: Callable[..., Expr], padding: float) -> Callable[..., Expr]:
    y, x = work.y, work.x

    def pixel(n: Expr, down: Expr, across: Expr, channel: Expr) -> Expr:
        down, across = down - y.before, across - x.before
        inside = tirx.all(down >= 0, down < y.size, across >= 0, across < x.size)
        value = image(n, down, across, channel)
        return tirx.if_then_else(inside, value, splat(padding, 1, str(value.ty.dtype)))

    if y.leaves_image or x.leaves_image:
        return te.compute((work.batch, y.reach, x.reach, work.channels), pixel, "padded")
    return image


def _windows(work: Windowed, image: Callable[..., Expr], padding: float) -> Callable[..., Expr]:
    """What a window holds, by output pixel, channel and tap."""
    y, x, padded = work.y, work.x, _padded(work, image, padding)

    def window(n: Expr, down: Expr, across: Expr, channel: Expr, *tap: Expr) -> Expr:
        down = down * y.stride + tap[0] * y.dilation
        return padded(n, down, across * x.stride + tap[1] * x.dilation, channel)

    return window


def _taps(work: Windowed) -> list[Any]:
    return [_across(work.y.kernel, "tap_y"), _across(work.x.kernel, "tap_x")]


def _image(work: Conv, source: Tensor) -> Callable[..., Expr]:
    return (lambda n, y, x, channel: source(n, channel, y, x)) if work.planar_input else source


def _conv_as_product(work: Any, sums: Sums, source: Tensor, weights: Tensor) -> Tensor:
    y, x, padded = work.y, work.x, _padded(work, _image(work, source), 0)

    def patch(pixel: Expr, place: Expr) -> Expr:
        row, tap = pixel // x.outputs, place // work.channels
        down = row % y.outputs * y.stride + tap // x.kernel * y.dilation
        across = pixel % x.outputs * x.stride + tap % x.kernel * x.dilation
        return padded(row // y.outputs, down, across, place % work.channels)

    pixels, depth = math.prod(work.output_shape[:3]), weights.shape[0]
    patches, k = te.compute((pixels, depth), patch, "patches"), _across(depth, "depth")
    shape = pixels, work.filters
    return te.compute(shape, lambda r, c: te.sum(patches[r, k] * weights[k, c], k), work.operator)


@_result.register
def _conv(work: Conv, sums: Sums, source: Tensor, weights: Tensor) -> Tensor:
    window, taps = _windows(work, _image(work, source), 0), _taps(work)
    depth, per_group = work.channels // work.groups, work.filters // work.groups
    k = _across(depth, "depth")

    def element(n: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        first = channel // per_group * depth if work.groups > 1 else 0
        return te.sum(window(n, y, x, first + k, *taps) * weights(*taps, k, channel), [*taps, k])

    return _output(work, element)


@_result.register
def _pool(work: Pool, sums: Sums, image: Tensor) -> Tensor:
    if work.operator == "max_pool":
        window, taps = _windows(work, image, -math.inf), _taps(work)
        largest = te.comm_reducer(_larger, lambda _: splat(-math.inf, 1))
        return _output(work, lambda *at: largest(window(*at, *taps), taps))

    def counted(axis: Axis, output: Expr) -> Expr:
        start = output * axis.stride - axis.before
        first, end = (
            (-axis.before, axis.size + axis.after) if work.counts_padding else (0, axis.size)
        )
        skipped = tirx.ceildiv(tirx.max(first - start, 0), axis.dilation)
        return tirx.min(tirx.ceildiv(end - start, axis.dilation), axis.kernel) - skipped

    def average(n: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        count = counted(work.y, y) * counted(work.x, x)
        return cast("float32", totals(n, y, x, channel)) / tirx.Cast("float32", count)

    extents = dict(zip(("tap_y", "tap_x"), fixed([work.y.kernel, work.x.kernel]), strict=True))
    totals = sums.of(_windows(work, image, 0), work.output_shape, extents, "sums")
    return _output(work, average)


def _larger(x: Expr, y: Expr) -> Expr:
    """NaN wins. TVM's own test for it is never vectorised."""
    is_nan = tirx.bitwise_and(tirx.reinterpret("int32", y), 0x7FFFFFFF) > 0x7F800000
    return tirx.Select(tirx.Or(y > x, is_nan), y, x)
