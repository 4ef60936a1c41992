"""Softmax and the normalisations."""

import math
from collections.abc import Sequence

from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.reductions import as_rows, mean, reduced, sum_of
from tunery_compiler.operators.registry import converts, option, type_named
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import MAXIMUM, SUM
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor


@converts("Softmax", "LogSoftmax")
def softmax(b: Builder, data: Tensor, axis: int | None = None) -> Tensor:
    rows, axis = as_rows(b, data, axis)
    rows.share()
    peak = reduced(b, MAXIMUM, rows, [axis])
    if b.node.operator == "Softmax":
        powers = b.map(lambda x, top: s.exp(x - top), rows, peak).stored()
        return b.map(lambda x, y: x / y, powers, reduced(b, SUM, powers, [axis])).reshape(
            data.shape
        )
    # The peak's own 1 stays out of the sum, where it would swamp a sure class's small loss.
    lesser = b.map(lambda x, top: s.where(x - top == 0, 0, s.exp(x - top)), rows, peak)
    ties = b.map(lambda x, top: x - top == 0, rows, peak)
    rest, count = (reduced(b, SUM, each, [axis]) for each in (lesser, ties))
    logs = b.map(lambda x, y: s.log1p(x + (y - 1)), rest, count)
    return b.map(lambda x, top, log: x - top - log, rows, peak, logs).reshape(data.shape)


def _moments(b: Builder, data: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    data.share()
    centre = mean(b, data, axes)
    return centre, mean(b, b.map(lambda x, y: (x - y) * (x - y), data, centre), axes)


def _inverse_root(b: Builder, variance: Tensor, epsilon: float) -> Tensor:
    return b.map(lambda value: 1 / s.sqrt(value + epsilon), variance)


def _affine(b: Builder, data: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    result = b.map(lambda x, y: x * y, data, gain.astype(data.dtype))
    return b.map(lambda x, y: x + y, result, shift.astype(data.dtype)) if shift else result


def _standardised(b: Builder, data: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    return b.map(lambda x, y, z: (x - y) * z, data, centre, scale)


def per_channel(b: Builder, values: Tensor, data: Tensor) -> Tensor:
    """`values`, shaped to broadcast along the second axis of `data`."""
    b.require_shape(values.shape, data.shape[1:2], "a parameter")
    return values.reshape((*values.shape, *[1] * (data.rank - 2)))


@converts("LayerNormalization")
def layer_norm(
    b: Builder,
    data: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    centre, variance = _moments(b, data, range(axis_of(b, axis, data.rank), data.rank))
    scale, stash = _inverse_root(b, variance, epsilon), type_named(stash_type)
    result = _affine(b, _standardised(b, data, centre, scale), gain, shift)
    return result, centre.astype(stash), scale.astype(stash)


@converts("RMSNormalization")
def rms_norm(
    b: Builder,
    data: Tensor,
    gain: Tensor,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    data.share()
    power = mean(b, b.map(lambda x: x * x, data), range(axis_of(b, axis, data.rank), data.rank))
    return _affine(b, _affine(b, data, _inverse_root(b, power, epsilon)), gain).astype(gain.dtype)


@converts("InstanceNormalization")
def instance_norm(
    b: Builder, data: Tensor, gain: Tensor, shift: Tensor, epsilon: float = 1e-5
) -> Tensor:
    centre, variance = _moments(b, data, range(2, data.rank))
    result = _standardised(b, data, centre, _inverse_root(b, variance, epsilon))
    return _affine(b, result, per_channel(b, gain, data), per_channel(b, shift, data))


@converts("BatchNormalization")
def batch_norm(
    b: Builder,
    data: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    if b.node.outputs > 1 and not training_mode:
        raise b.unsupported("the training outputs of opsets before 14")
    shaped = (per_channel(b, p, data) if spatial and data.rank > 1 else p for p in parameters)
    gain, shift, *statistics = (each.astype(data.dtype) for each in shaped)
    running = []
    if training_mode:
        statistics = list(_moments(b, data, replaced(range(data.rank), 1)))
        for old, new in zip(parameters[2:], statistics, strict=True):
            now = new.reshape(old.shape).astype(old.dtype)
            running.append(b.map(lambda x, y: x * momentum + y * (1 - momentum), old, now))
    result = _standardised(b, data, statistics[0], _inverse_root(b, statistics[1], epsilon))
    return _affine(b, result, gain, shift), *running


@converts("LpNormalization")
def lp_norm(b: Builder, data: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    data.share()
    term, root = option(b, str(p), {"1": (s.absolute, s.absolute), "2": (lambda x: x * x, s.sqrt)})
    norm = b.map(root, sum_of(b, term, data, [axis_of(b, axis, data.rank)]))
    return b.map(lambda x, length: s.where(length == 0, 0, x / length), data, norm)


@converts("LRN")
def local_response_norm(
    b: Builder, data: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def square(index: Index, tap: Index) -> Value:
        channel = index[1] + tap[0] - math.floor((size - 1) / 2)
        value = data[replaced(index, 1, channel)]
        return s.guarded(s.is_within(channel, 0, data.shape[1]), value * value, 0)

    total = b.reduce(SUM, data.shape, [size], data.dtype, square)
    return b.map(lambda x, y: x * s.power(bias + alpha / size * y, -beta), data, total)
