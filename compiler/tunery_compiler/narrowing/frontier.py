"""Orders plans from float32 to the fastest, so that each step buys the most time for its error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tunery.documents.accuracy import LayerPrecision
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.narrowing.sensitivity import Table
from tunery_compiler.narrowing.writing import Plan

LEAST_GAIN = 1.03  # Below it, a measured gain may be noise.


class Forecast(NamedTuple):
    plan: Plan
    seconds: float
    error: float


class _Step(NamedTuple):
    price: float  # Squared error for each second saved.
    layer: Layer
    precision: LayerPrecision


def frontier(layers: Sequence[Layer], seconds: Table, squared_errors: Table) -> list[Forecast]:
    """Each plan differs from the one before in one layer."""
    steps = [step for layer in layers for step in _hull(layer, seconds, squared_errors)]
    plan: list[LayerPrecision] = ["float32" for _ in layers]

    def forecast() -> Forecast:
        keys = list(zip(layers, plan, strict=True))
        error = math.sqrt(sum(squared_errors.get(key, 0) for key in keys))
        return Forecast(tuple(plan), sum(seconds[key] for key in keys), error)

    found = [forecast()]
    for step in sorted(steps, key=lambda step: step.price):
        plan[step.layer.number] = step.precision
        found.append(forecast())
    return found


def _hull(layer: Layer, seconds: Table, squared_errors: Table) -> list[_Step]:
    """The precisions that are best at some price, in the order of their prices."""
    options = {
        precision: (seconds[key], error)
        for key, error in squared_errors.items()
        for owner, precision in [key]
        if owner is layer and key in seconds and math.isfinite(error)
    }
    steps, time, error, price = list[_Step](), seconds[layer, "float32"], 0.0, 0.0
    while prices := {
        precision: (own_error - error) / (time - own_time)
        for precision, (own_time, own_error) in options.items()
        if LEAST_GAIN * own_time < time
    }:
        precision = min(prices, key=prices.__getitem__)
        (time, error), price = options[precision], max(price, prices[precision])
        steps.append(_Step(price, layer, precision))
    return steps
