"""Renders report.html, which needs no script and no other file."""

import math
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tunery.documents import describe_shapes, open_sizes_of
from tunery.documents.manifest import CurvePoint, Graph, Manifest
from tunery_common.quantities import in_digits

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 200, 52, 16, 10, 40  # In the chart's units.
_TICKS = 4
_LEAST_SPAN = 0.1  # Of the slowest time. A gain of a thousandth must not look like a cliff.


@dataclass(frozen=True)
class _Chart:
    path: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    size = _WIDTH, _HEIGHT
    left, right, bottom = _LEFT, _WIDTH - _RIGHT, _HEIGHT - _BOTTOM


def render_report(manifest: Manifest, graph: Graph) -> str:
    findings = manifest.findings
    assert findings is not None
    nodes: dict[str, list[list[str]]] = defaultdict(list)  # For each kernel and call.
    for call in graph.variants[0].calls:
        nodes[call.kernel].append(call.nodes)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(digits=in_digits, shapes=describe_shapes, open_sizes=open_sizes_of)
    return templates.get_template("report.html").render(
        **dict(manifest),
        variants=graph.variants,
        nodes=nodes,
        chart=_chart(findings.curve) if findings.curve and findings.curve[0].kernels_ms else None,
        theme=files("tunery_common").joinpath("theme.css").read_text(),
    )


def _chart(curve: list[CurvePoint]) -> _Chart:
    times = [point.kernels_ms for point in curve]
    xs = _ticks(curve[0].trials, curve[-1].trials, least_step=1)
    ys = _ticks(min(*times, (1 - _LEAST_SPAN) * max(times)), max(times))

    def x(trials: float) -> float:
        return round(_LEFT + (_Chart.right - _LEFT) * (trials - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(ms: float) -> float:
        return round(_TOP + (_Chart.bottom - _TOP) * (ys[-1] - ms) / (ys[-1] - ys[0]), 1)

    steps = "".join(f"H{x(point.trials)}V{y(point.kernels_ms)}" for point in curve[1:])
    return _Chart(
        path=f"M{x(curve[0].trials)} {y(times[0])}{steps}",
        x_ticks=[(x(tick), f"{tick:g}") for tick in xs],
        y_ticks=[(y(tick), f"{tick:.6g}") for tick in ys],
    )


def _ticks(least: float, most: float, least_step: float = 0) -> list[float]:
    """Round numbers that enclose both."""
    rough = max((most - least) / _TICKS, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    return [n * step for n in range(math.floor(least / step), math.ceil(most / step) + 1)]
