"""Each workload as tensor expressions, for schedules to start from.

The result's block has the operator's name. The block `epilogue` follows, if there is one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from tunery_compiler.kernels.program import Expr, splat
from tunery_compiler.kernels.workloads import (
    Attention,
    Axis,
    Concatenate,
    Conv,
    Dense,
    MatMul,
    Normalise,
    Pool,
    Softmax,
    Transpose,
    Windowed,
    Workload,
)

Tensor = Any


def define(workload: Workload, as_product: bool = False) -> list[Tensor]:
    """The inputs, the weights if there are any, and the result before the epilogue.

    `as_product` makes a convolution of one group a product of its patches and its weights.
    """
    shapes = {f"input{n}": shape for n, shape in enumerate(workload.input_shapes)}
    if weights := workload.weight_shape:
        shapes["weights"] = (math.prod(weights[:-1]), weights[-1]) if as_product else weights
    arguments = [te.placeholder(shape, workload.dtype, name) for name, shape in shapes.items()]
    result = _conv_as_product if as_product else _result
    return [*arguments, result(workload, *map(_widened, arguments))]


def with_epilogue(workload: Workload, result: Tensor) -> list[Tensor]:
    """The epilogue's operands, and the output."""
    if not workload.epilogue.steps and workload.dtype == "float32":
        return [result]
    shapes = {"channel": result.shape[-1:], "element": result.shape}
    operands = [
        te.placeholder(shapes[kind], workload.dtype, f"operand{n}")
        for n, kind in enumerate(workload.epilogue.operands)
    ]

    def element(*at: Expr) -> Expr:
        values = [_as("float32", operand(*at[-operand.ndim :])) for operand in operands]
        return _as(workload.dtype, workload.epilogue.on_scalars(result(*at), values))

    return [*operands, te.compute(result.shape, element, "epilogue")]


def _as(dtype: str, value: Expr) -> Expr:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def _widened(tensor: Tensor) -> Tensor:
    if str(tensor.dtype) == "float32":
        return tensor
    return te.compute(
        tensor.shape, lambda *at: _as("float32", tensor(*at)), f"wide_{tensor.op.name}"
    )


@functools.singledispatch
def _result(work: Workload, *arguments: Tensor) -> Tensor:
    raise NotImplementedError(work.operator)


def _output(work: Workload, element: Callable[..., Expr]) -> Tensor:
    return te.compute(work.output_shape, element, work.operator)


def _across(size: int, name: str) -> Any:
    return te.reduce_axis((0, size), name)


@_result.register
def _dense(work: Dense, left: Tensor, weights: Tensor) -> Tensor:
    k = _across(work.depth, "depth")
    return _output(work, lambda row, column: te.sum(left[row, k] * weights[k, column], k))


@_result.register
def _matmul(work: MatMul, left: Tensor, right: Tensor) -> Tensor:
    k = _across(work.depth, "depth")
    return _output(work, lambda n, row, column: te.sum(left[n, row, k] * right[n, k, column], k))


@_result.register
def _transpose(work: Transpose, source: Tensor) -> Tensor:
    return _output(work, lambda n, row, column: source[n, column, row])


@_result.register
def _concatenate(work: Concatenate, *parts: Tensor) -> Tensor:
    def element(row: Expr, channel: Expr) -> Expr:
        value, end = parts[0][row, channel], work.widths[0]
        for part, width in zip(parts[1:], work.widths[1:], strict=True):
            value = tirx.if_then_else(channel >= end, part[row, channel - end], value)
            end += width
        return value

    return _output(work, element)


def _along_rows(source: Tensor, name: str, reduce: Any, term: Any = lambda x: x) -> Tensor:
    *rows, length = source.shape
    k = _across(length, "along")
    return te.compute(rows, lambda *row: reduce(term(source(*row, k)), k), name)


def _powers_and_totals(scores: Tensor) -> tuple[Tensor, Tensor]:
    peaks = _along_rows(scores, "peaks", te.max)
    powers = te.compute(scores.shape, lambda *at: te.exp(scores(*at) - peaks(*at[:-1])), "powers")
    return powers, _along_rows(powers, "totals", te.sum)


@_result.register
def _softmax(work: Softmax, scores: Tensor) -> Tensor:
    powers, totals = _powers_and_totals(scores)
    return _output(work, lambda row, channel: powers[row, channel] / totals[row])


@_result.register
def _normalise(work: Normalise, source: Tensor) -> Tensor:
    rows, count = source, splat(work.channels, 1)
    if work.centres:
        sums = _along_rows(source, "sums", te.sum)
        rows = te.compute(source.shape, lambda r, c: source[r, c] - sums[r] / count, "centred")
    squares = _along_rows(rows, "squares", te.sum, lambda x: x * x)
    return _output(work, lambda r, c: rows[r, c] / te.sqrt(squares[r] / count + work.epsilon))


@_result.register
def _attention(work: Attention, *inputs: Tensor) -> Tensor:
    def read(number: int, at: Sequence[Expr]) -> Expr:
        view = work.inputs[number]
        steps = (index * stride for index, stride in zip(at, view.strides, strict=True))
        return inputs[number][sum(steps, view.offset)]

    def product(*at: Expr) -> Expr:
        (*head, query, key), k = at, _across(work.depth, "depth")
        return te.sum(read(0, [*head, query, k]) * read(1, [*head, key, k]), k)

    def score(*at: Expr) -> Expr:
        *head, query, key = at
        scaled = products(*at) * work.scale
        return scaled + read(3, [*head, key, query]) if len(inputs) > 3 else scaled

    def share(*at: Expr) -> Expr:
        total = totals(*at[:-1])
        value = powers(*at) / total
        return tirx.Select(total > 0.0, value, splat(0, 1)) if work.zeroes_nan else value

    def element(*stored: Expr) -> Expr:
        *head, query, column = (stored[order.index(axis)] for axis in range(len(order)))
        key = _across(work.keys, "key")
        return te.sum(shares(*head, query, key) * read(2, [*head, key, column]), key)

    by_head = (*work.batch, work.queries, work.columns)
    order = sorted(range(len(by_head)), key=lambda axis: -work.output.strides[axis])  # In memory.
    products = te.compute((*work.batch, work.queries, work.keys), product, "products")
    powers, totals = _powers_and_totals(te.compute(products.shape, score, "scores"))
    shares = te.compute(products.shape, share, "shares")
    return te.compute([by_head[axis] for axis in order], element, work.operator)


def _padded(work: Windowed, image: Callable[..., Expr], padding: float) -> Callable[..., Expr]:
    y, x = work.y, work.x

    def pixel(n: Expr, down: Expr, across: Expr, channel: Expr) -> Expr:
        down, across = down - y.before, across - x.before
        inside = tirx.all(down >= 0, down < y.size, across >= 0, across < x.size)
        return tirx.if_then_else(inside, image(n, down, across, channel), splat(padding, 1))

    if y.leaves_image or x.leaves_image:
        return te.compute((work.batch, y.reach, x.reach, work.channels), pixel, "padded")
    return image


def _windows(work: Windowed, image: Callable[..., Expr], padding: float) -> tuple[Any, list[Any]]:
    """What a window holds, by output pixel and channel, and the two axes that walk through it."""
    y, x, padded = work.y, work.x, _padded(work, image, padding)
    taps = [_across(y.kernel, "tap_y"), _across(x.kernel, "tap_x")]

    def window(n: Expr, down: Expr, across: Expr, channel: Expr) -> Expr:
        down = down * y.stride + taps[0] * y.dilation
        return padded(n, down, across * x.stride + taps[1] * x.dilation, channel)

    return window, taps


def _image(work: Conv, source: Tensor) -> Callable[..., Expr]:
    return (lambda n, y, x, channel: source[n, channel, y, x]) if work.planar_input else source


def _conv_as_product(work: Any, source: Tensor, weights: Tensor) -> Tensor:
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
def _conv(work: Conv, source: Tensor, weights: Tensor) -> Tensor:
    window, taps = _windows(work, _image(work, source), 0)
    depth, per_group = work.channels // work.groups, work.filters // work.groups
    k = _across(depth, "depth")

    def element(n: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        first = channel // per_group * depth if work.groups > 1 else 0
        return te.sum(window(n, y, x, first + k) * weights(*taps, k, channel), [*taps, k])

    return _output(work, element)


@_result.register
def _pool(work: Pool, image: Tensor) -> Tensor:
    if work.operator == "max_pool":
        window, taps = _windows(work, image, -math.inf)
        largest = te.comm_reducer(lambda x, y: tirx.Max(x, y), lambda _: splat(-math.inf, 1))
        return _output(work, lambda *at: largest(window(*at), taps))

    def counted(axis: Axis, output: Expr) -> Expr:
        start = output * axis.stride - axis.before
        first, end = (
            (-axis.before, axis.size + axis.after) if work.counts_padding else (0, axis.size)
        )
        skipped = tirx.ceildiv(tirx.max(first - start, 0), axis.dilation)
        return tirx.min(tirx.ceildiv(end - start, axis.dilation), axis.kernel) - skipped

    def average(n: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        count = counted(work.y, y) * counted(work.x, x)
        return sums[n, y, x, channel] / tirx.Cast("float32", count)

    window, taps = _windows(work, image, 0)
    sums = te.compute(work.output_shape, lambda *at: te.sum(window(*at), taps), "sums")
    return _output(work, average)
