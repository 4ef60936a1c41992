"""Softmax and the normalisations."""

import math
from collections.abc import Sequence

from tunery_compiler.operators.axes import axes_of, axis_of, replaced
from tunery_compiler.operators.reductions import as_rows, float64_mean, mean, reduced, sum_of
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


def _moments(b: Builder, data: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    data.share()
    exact = float64_mean(b, data, axes).stored()
    centre = exact.astype(data.dtype).stored()
    # Far from zero, what the mean loses in rounding can be much of a deviation.
    lost = b.map(lambda x, y: y - s.cast(x, "float64"), centre, exact).stored()

    def deviations() -> Tensor:
        return b.map(lambda x, y, z: x - y - z, data, centre, lost)

    return centre, deviations(), mean(b, b.map(lambda x: x * x, deviations()), axes)


def _inverse_root(b: Builder, variance: Tensor, epsilon: float) -> Tensor:
    return b.map(lambda value: 1 / s.sqrt(value + epsilon), variance)


def _affine(b: Builder, data: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    result = b.map(lambda x, y: x * y, data, gain.astype(data.dtype))
    return b.map(lambda x, y: x + y, result, shift.astype(data.dtype)) if shift else result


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
    axes = range(axis_of(b, axis, data.rank), data.rank)
    centre, deviations, variance = _moments(b, data, axes)
    scale, stash = _inverse_root(b, variance, epsilon), type_named(stash_type)
    result = _affine(b, _affine(b, deviations, scale), gain, shift)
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
    _, deviations, variance = _moments(b, data, range(2, data.rank))
    result = _affine(b, deviations, _inverse_root(b, variance, epsilon))
    return _affine(b, result, per_channel(b, gain, data), per_channel(b, shift, data))


# ONNX's functions for the next two subtract the squared mean from the mean square, which leaves
# nothing of the variance of data far from zero.


@converts("GroupNormalization")
def group_norm(
    b: Builder,
    data: Tensor,
    gain: Tensor,
    shift: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    b.require(data.rank > 1 and num_groups > 0, "there are no channels or no groups")
    batch, channels, *sizes = data.shape
    b.require(channels % num_groups == 0, "the groups do not divide the channels")
    groups = data.reshape((batch, num_groups, channels // num_groups, math.prod(sizes)))
    _, deviations, variance = _moments(b, groups, [2, 3])

    def shaped(values: Tensor) -> Tensor:
        """Before opset 21, there is one for each group."""
        if b.node.opset < 21:
            return per_channel(b, values, groups)
        return per_channel(b, values, data).reshape((*groups.shape[1:3], 1))

    result = _affine(b, deviations, _inverse_root(b, variance, epsilon))
    return _affine(b, result, shaped(gain), shaped(shift)).reshape(data.shape)


@converts("MeanVarianceNormalization")
def mean_variance_norm(
    b: Builder, data: Tensor, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    chosen = axes_of(b, axes or range(data.rank), data.rank, distinct=False)
    _, deviations, variance = _moments(b, data, chosen)
    return _affine(b, deviations, b.map(lambda value: 1 / (s.sqrt(value) + epsilon), variance))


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
    gain, shift, centre, variance = (each.astype(data.dtype) for each in shaped)
    running = []
    if training_mode:
        centre, deviations, variance = _moments(b, data, replaced(range(data.rank), 1))
        for old, new in zip(parameters[2:], (centre, variance), strict=True):
            now = new.reshape(old.shape).astype(old.dtype)
            running.append(b.map(lambda x, y: x * momentum + y * (1 - momentum), old, now))
    else:
        deviations = b.map(lambda x, y: x - y, data, centre)
    result = _affine(b, deviations, _inverse_root(b, variance, epsilon))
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
