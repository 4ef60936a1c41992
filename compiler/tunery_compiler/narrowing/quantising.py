"""The numbers of a layer in int8: its balance, its weights, and the correction of its bias."""

from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.narrowing.statistics import Statistics

_LARGEST_WEIGHT, _STEPS = 127, 255
_LEAST_SHARE = 0.1  # Of a usual channel's size. One that was idle may wake on other inputs.


@dataclass(frozen=True)
class IntegerLayer:
    balance: Array  # It multiplies each input channel, and divides that channel's weights.
    weights: Array  # In the operator's layout.
    scales: Array  # For each output channel, as is the correction.
    correction: Array  # It takes off the mean that the weights' rounding adds.


def quantise(layer: Layer, seen: Statistics, balances: bool) -> IntegerLayer:
    original = np.moveaxis(layer.weights(), layer.column_axis, 0)
    columns, depth = original.shape[:2]
    # By group, output channel, input channel and tap.
    weights = original.reshape(layer.groups, columns // layer.groups, depth, -1)

    def by_input(values: Array) -> Array:
        return values.astype(np.float32).reshape(layer.groups, 1, depth, 1)

    balance = _balance(weights, seen) if balances else np.ones(len(seen.peaks), np.float32)
    weights = weights / by_input(balance)
    peaks = np.abs(weights).max((2, 3), keepdims=True)
    scales = np.maximum(peaks / _LARGEST_WEIGHT, np.finfo(np.float32).tiny)
    steps = np.rint(weights / scales)
    lost = (weights - steps * scales) * by_input(seen.mean * balance)
    correction = lost.sum((2, 3)).ravel() * np.float32(layer.attribute("alpha", 1))
    integers = np.moveaxis(steps.astype(np.int8).reshape(original.shape), 0, layer.column_axis)
    return IntegerLayer(balance, integers, scales.ravel(), correction)


def _balance(weights: Array, seen: Statistics) -> Array:
    """Half of a large channel's size moves into its weights (Xiao et al., SmoothQuant, 2023).

    Its peak decides the step of all channels, and its usual size the cost of the weights' rounding.
    """
    input_sizes = np.sqrt(_floored(seen.peaks) * _floored(np.sqrt(seen.squares / seen.rows)))
    weight_sizes = _floored(np.sqrt(np.square(weights).mean((1, 3))).ravel())
    balance: Array = np.sqrt(weight_sizes / input_sizes)
    return (balance / np.median(balance)).astype(np.float32)


def _floored(sizes: Array) -> Array:
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1
    floored: Array = np.maximum(sizes.astype(np.float64), _LEAST_SHARE * usual)
    return floored


def scale_and_zero(seen: Statistics, balance: Array) -> tuple[Array, Array]:
    """Of bytes that hold all that calibration saw."""
    low, high = float((seen.least * balance).min()), float((seen.greatest * balance).max())
    scale = np.maximum(np.float32((high - low) / _STEPS), np.finfo(np.float32).tiny)
    return np.asarray(scale), np.asarray(np.rint(-low / scale).clip(0, _STEPS), np.uint8)
