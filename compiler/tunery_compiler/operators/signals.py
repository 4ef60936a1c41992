"""Fourier transforms by their definition, for those that no pass has turned into products."""

import math

from tunery_compiler.operators.axes import around, axis_of, by_axis
from tunery_compiler.operators.registry import converts, type_named
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

_cos = s.function("cos")


def _transform(
    b: Builder, data: Tensor, axis: Size, length: Size, onesided: int, inverse: int = 0
) -> Tensor:
    """The last axis has the real part, and perhaps the imaginary one."""
    (*shape, parts), (length,) = data.shape, b.measured([length])
    b.require((length > 0) & ((parts == 1) | (parts == 2)), "the length or the last axis is wrong")
    rows = data.reshape((*around(shape, axis), parts))
    outer, given, inner, _ = rows.shape

    def turned(index: Index) -> Value:
        """The cosine and the sine of each angle, and then minus the sine."""
        angle = s.cast(index[0], "float64") * (2 * math.pi) / s.cast(length, "float64")
        lag = s.cast(s.pick([0, 1, -1], index[1]), "float64") * (math.pi / 2)
        return _cos((angle if inverse else -angle) - lag)

    table = b.compute((length, 3), "float64", turned).stored()

    def term(index: Index, source: Index) -> Value:
        step, part = source
        factor = table[index[1] * step % length, s.where(part == index[3], 0, 1 + part)]
        return s.cast(rows[index[0], step, index[2], part], "float64") * factor

    count = length // 2 + 1 if onesided else length
    sums = b.reduce(
        SUM, (outer, count, inner, 2), (s.minimum(length, given), parts), "float64", term
    )
    divisor = s.cast(length if inverse else 1, "float64")
    result = b.map(lambda x: x / divisor, sums, dtype=data.dtype)
    return result.reshape((*by_axis(b, [axis], [count], shape), 2))


@converts("DFT")
def fourier(
    b: Builder,
    data: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if inverse and onesided:
        raise b.unsupported("both inverse and onesided")
    default = -2 if b.node.opset >= 20 else 1
    chosen = axis.number() if isinstance(axis, Tensor) else default if axis is None else axis
    chosen = axis_of(b, chosen, data.rank)
    b.require(chosen < data.rank - 1, "the axis is that of the real and imaginary parts")
    count = length.number() if length else s.pick(data.shape, chosen)
    return _transform(b, data, chosen, count, onesided, inverse)


@converts("STFT")
def short_time_fourier(
    b: Builder,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    onesided: int = 1,
) -> Tensor:
    b.require(signal.rank in (2, 3), "the signal does not have two or three axes")
    if signal.rank == 2:
        signal = signal.reshape((*signal.shape, 1))
    batch, samples, parts = signal.shape
    length = frame_length.number() if frame_length else window.size if window else samples
    length, step = b.fixed(length, frame_step.number())
    b.require((step > 0) & s.is_within(length, 1, samples + 1), "the frames do not fit the signal")
    if window:
        b.require_shape(window.shape, [length], "the window")
    frames = b.compute(
        (batch, (samples - length) // step + 1, length, parts),
        signal.dtype,
        lambda i: signal[i[0], i[1] * step + i[2], i[3]] * (window[i[2]] if window else 1),
    )
    return _transform(b, frames, 2, length, onesided)


@converts("MelWeightMatrix")
def mel_weights(b: Builder, *settings: Tensor, output_datatype: int = 1) -> Tensor:
    bins, length = b.fixed(*(each.number() for each in settings[:2]))
    rate, *edges = (s.cast(each.number(), "float64") for each in settings[2:])
    b.require(rate > 0, "the sample rate is not positive")
    low, high = (s.log(1 + hertz / 700) for hertz in edges)

    def corner(index: Index) -> Size:
        mel = low + (high - low) * s.cast(index[0], "float64") / s.cast(bins + 2, "float64")
        return s.whole(s.floor(s.cast(length + 1, "float64") * 700 * (s.exp(mel) - 1) / rate))

    shape = b.measured((length // 2 + 1, bins))
    corners = b.compute([bins + 2], "int64", corner).stored()

    def weight(index: Index) -> Value:
        row = s.cast(index[0], "float32")
        start, peak, end = (s.cast(corners[index[1] + n], "float32") for n in range(3))
        slope = s.where(row < peak, (row - start) / (peak - start), (end - row) / (end - peak))
        return s.where(row == peak, 1, s.where((row >= start) & (row < end), slope, 0))

    return b.compute(shape, type_named(output_datatype), weight)
