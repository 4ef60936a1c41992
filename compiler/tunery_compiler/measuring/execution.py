"""What an artifact answers, and how long it takes."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from tunery.arrays import Array
from tunery.errors import InputError
from tunery.runtime.model import CompiledModel, load
from tunery_compiler.measuring.timing import Rounds, by_turns, timed
from tunery_compiler.verification.check import Answer
from tunery_compiler.verification.reference import indices_of

Inputs = Sequence[Mapping[str, Array]]  # For each run.

_RUNS = Rounds(fewest=3, most=50, duration_s=0.5, limit_s=15)
_TOO_SLOW_TO_REPEAT_S = 20


class Runnable(Protocol):
    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]: ...

    def timer(self, inputs: Mapping[str, Array]) -> Callable[[], float]: ...


class Execution(NamedTuple):
    answers: list[Answer]  # For each run.
    latency_ms: float | None = None  # With the first.
    device: str | None = None  # A tracker's.


class LoadedModel:
    """On this machine, through `tunery.load`."""

    def __init__(self, folder: Path) -> None:
        self._model = load(folder)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return run_repeatably(self._model, inputs)

    def timer(self, inputs: Mapping[str, Array]) -> Callable[[], float]:
        return functools.partial(timed, self._model.run, inputs)


def run_repeatably(model: CompiledModel, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """As a device runs it: with the stored random state, and with indices in place of strings."""
    model.reseed(0)
    outputs = model.run(inputs)
    strings = (name for name in model.labels if outputs[name].dtype.kind == "U")
    return outputs | {name: indices_of(name, outputs[name], model.labels[name]) for name in strings}


def answers_of(model: Runnable, inputs: Inputs) -> list[Answer]:
    answers = list[Answer]()
    for each in inputs:
        try:
            answers.append(model.run(each))
        except InputError as refusal:
            answers.append(refusal)
    return answers


def execute(
    model: Runnable,
    inputs: Inputs,
    while_timing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Execution:
    answers = list[Answer]()
    times = [timed(lambda: answers.extend(answers_of(model, inputs[:1])))]
    answers += answers_of(model, inputs[1:])
    if times[0] < _TOO_SLOW_TO_REPEAT_S:
        timer = model.timer(inputs[0])
        with while_timing():
            (times,) = by_turns([timer], _RUNS)
    return Execution(answers, round(1000 * statistics.median(times), 4))
