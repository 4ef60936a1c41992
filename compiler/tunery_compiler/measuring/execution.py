"""What an artifact answers, and how long it takes."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from tunery.arrays import Array
from tunery.runtime.model import load

_TIMING_S, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50


class Runnable(Protocol):
    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]: ...

    def timer(self, inputs: Mapping[str, Array]) -> Callable[[], float]: ...


class Performance(NamedTuple):
    outputs: list[dict[str, Array]]  # For each set of shapes.
    latency_ms: float | None = None  # With the first.
    device: str | None = None  # A tracker's.


class LoadedModel:
    """On this machine, as a user would run it."""

    def __init__(self, folder: Path) -> None:
        self._model = load(folder)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._model.run(inputs)

    def timer(self, inputs: Mapping[str, Array]) -> Callable[[], float]:
        def seconds() -> float:
            start = time.perf_counter()
            self._model.run(inputs)
            return time.perf_counter() - start

        return seconds


def perform(
    model: Runnable,
    inputs: Sequence[Mapping[str, Array]],
    while_timing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Performance:
    outputs, timer, times = list(map(model.run, inputs)), model.timer(inputs[0]), list[float]()
    with while_timing():
        while len(times) < _FEWEST_RUNS or (sum(times) < _TIMING_S and len(times) < _MOST_RUNS):
            times.append(timer())
    return Performance(outputs, round(1000 * statistics.median(times), 4))
