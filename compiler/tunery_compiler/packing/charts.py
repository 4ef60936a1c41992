"""Places the points and ticks of the report's charts."""

import math
from dataclasses import dataclass

from tunery.documents.accuracy import Accuracy, MeasuredPlan
from tunery.documents.manifest import CurvePoint

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 200, 52, 16, 10, 40  # In the chart's units.
_TICKS = 4
_LEAST_SPAN = 0.1  # Of the slowest time. A gain of a thousandth must not look like a cliff.
_ZERO_AT, _DECADES_FROM = _LEFT + 14, _LEFT + 60  # A logarithmic axis has no place for 0.
_LEAST_ERROR, _MOST_ERROR = 1e-9, 1e3  # Others are drawn at the axis' ends.
_MOST_DECADE_LABELS = 7


@dataclass(frozen=True)
class _Axes:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    size = _WIDTH, _HEIGHT
    left, right, top, bottom = _LEFT, _WIDTH - _RIGHT, _TOP, _HEIGHT - _BOTTOM


@dataclass(frozen=True)
class TuningChart(_Axes):
    path: str


@dataclass(frozen=True)
class PlanChart(_Axes):
    points: list[tuple[float, float, MeasuredPlan]]  # The chosen one is last, and so on top.
    limit_at: float


def tuning_chart(curve: list[CurvePoint]) -> TuningChart:
    times = [point.kernels_ms for point in curve]
    xs = _ticks(curve[0].trials, curve[-1].trials, least_step=1)
    ys = _ticks(min(*times, (1 - _LEAST_SPAN) * max(times)), max(times))

    def x(trials: float) -> float:
        return _between(_LEFT, _Axes.right, (trials - xs[0]) / (xs[-1] - xs[0]))

    steps = "".join(f"H{x(point.trials)}V{_y(point.kernels_ms, ys)}" for point in curve[1:])
    return TuningChart(
        path=f"M{x(curve[0].trials)} {_y(times[0], ys)}{steps}",
        x_ticks=[(x(tick), f"{tick:g}") for tick in xs],
        y_ticks=_labelled(ys),
    )


def plan_chart(accuracy: Accuracy) -> PlanChart:
    """Time against error."""

    def decade(error: float) -> float:
        return math.log10(max(error, _LEAST_ERROR) if error < _MOST_ERROR else _MOST_ERROR)

    plans = sorted(accuracy.plans, key=lambda plan: plan.chosen)
    decades = [decade(accuracy.limit), *(decade(plan.error) for plan in plans if plan.error)]
    first, last = math.ceil(min(decades)) - 1, math.floor(max(decades)) + 1
    ys = _ticks(0, max(plan.ms for plan in plans) or 1)

    def x(power: float) -> float:
        return _between(_DECADES_FROM, _Axes.right, (power - first) / (last - first))

    powers = range(first, last + 1, math.ceil((last - first + 1) / _MOST_DECADE_LABELS))
    return PlanChart(
        points=[(x(decade(p.error)) if p.error else _ZERO_AT, _y(p.ms, ys), p) for p in plans],
        limit_at=x(decade(accuracy.limit)),
        x_ticks=[(_ZERO_AT, "0"), *((x(power), f"{10.0**power:g}") for power in powers)],
        y_ticks=_labelled(ys),
    )


def _between(start: float, end: float, share: float) -> float:
    return round(start + (end - start) * share, 1)


def _y(ms: float, ticks: list[float]) -> float:
    return _between(_Axes.bottom, _TOP, (ms - ticks[0]) / (ticks[-1] - ticks[0]))


def _labelled(ticks: list[float]) -> list[tuple[float, str]]:
    return [(_y(tick, ticks), f"{tick:.6g}") for tick in ticks]


def _ticks(least: float, most: float, least_step: float = 0) -> list[float]:
    """Round numbers that enclose both."""
    rough = max((most - least) / _TICKS, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    return [n * step for n in range(math.floor(least / step), math.ceil(most / step) + 1)]
