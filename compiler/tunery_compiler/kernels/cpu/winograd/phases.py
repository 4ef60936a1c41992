"""Copies an image of few channels so that a strided convolution of it has stride 1, and more."""

from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.cpu.winograd.loops import taps_of
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Index,
    Memory,
    Program,
    as_index,
    ceil_div,
    divided,
    splat,
)
from tunery_compiler.workloads import Axis, Conv


def in_order_of_copy(conv: Conv, weights: Array) -> Array:
    """They come with the axes of a pixel's phases, down and across, before that of its channels."""
    return weights.swapaxes(-3, -2) if conv.planar_input else weights


def phases_as_channels(
    program: Program, image: Memory, conv: Conv, outputs: int, depth: int
) -> tuple[Memory, Conv]:
    """With the convolution that reads the copy, in which values that were neighbours stay so.

    Zeros pad it to whole patches of `outputs`, and each pixel to `depth` channels.
    """
    y, x, stride = conv.y, conv.x, conv.x.stride
    height, width = (
        program.let(ceil_div(axis.outputs, outputs) * outputs + taps_of(conv) - 1)
        for axis in (y, x)
    )
    planes, pixel = (conv.channels, 1) if conv.planar_input else (1, conv.channels)
    copy = program.scratch("phases", conv.batch * height * width * depth)
    with program.loop("line", conv.batch * height, parallel=True) as line:
        item, top = divided(as_index(line), height)
        for at, length in program.pieces("clear", width * depth, CACHE_LINE):
            copy.store(line * width * depth + at, splat(0, length))
        with program.loop("down", stride) as down:
            row = program.let(top * stride + down - y.before)
            with (
                program.when(tirx.all(row >= 0, row < y.size)),
                program.loop("pixel", width) as place,
            ):
                left = program.let(as_index(place * stride - x.before))
                at = program.let((line * width + place) * depth + down * stride * conv.channels)
                for is_inner in program.cases(tirx.all(left >= 0, left + stride <= x.size)):
                    for across in range(1 if is_inner else stride):
                        column, count = left + across, pixel * (stride if is_inner else 1)
                        for _ in program.only_if(is_inner or (column >= 0) & (column < x.size)):
                            for plane in range(planes):
                                first = ((item * planes + plane) * y.size + row) * x.size
                                values = image.load((first + column) * pixel, count)
                                copy.store(at + (plane * stride + across) * pixel, values)

    def axis(size: Index) -> Axis:
        return Axis.model_construct(size=size, outputs=size)

    return copy, conv.model_copy(update={"y": axis(height), "x": axis(width), "channels": depth})
