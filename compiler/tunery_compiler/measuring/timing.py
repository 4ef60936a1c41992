"""The one timer, and how a trial gets from it a figure that noise does not decide."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tunery.documents import TuningOptions

Timer = Callable[[], float]  # Makes one call, and returns its seconds.
Reading = TypeVar("Reading")

_FEWEST_CONFIRMING_REPEATS = 7


@dataclass(frozen=True)
class Rounds:
    """Beyond the fewest, they go on until `duration_s` is over or the most are made."""

    fewest: int
    most: float
    duration_s: float
    reverse: bool = True  # Every other one, so that none is always first.
    limit_s: float = math.inf  # No round but the first begins if it would end later than this.


def by_turns(timers: Sequence[Callable[[], Reading]], rounds: Rounds) -> list[list[Reading]]:
    """For each timer, its reading in each round. Since they take turns, noise strikes all alike."""
    start = time.perf_counter()
    turns = [(timer, list[Reading]()) for timer in timers]
    for number in itertools.count():
        spent_s = time.perf_counter() - start
        if number >= rounds.most or (number >= rounds.fewest and spent_s >= rounds.duration_s):
            break
        if number and spent_s + spent_s / number > rounds.limit_s:
            break
        for timer, readings in turns[:: -1 if rounds.reverse and number % 2 else 1]:
            readings.append(timer())
    return [readings for _, readings in turns]


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def weighted(timers: Sequence[Timer], weights: Sequence[float]) -> Timer:
    """Their geometric mean. A tenth gained counts by its timer's weight, and not by its length."""
    return lambda: math.prod(
        timer() ** weight for timer, weight in zip(timers, weights, strict=True)
    )


def seconds(timer: Timer, options: TuningOptions) -> float:
    repeats = (by_turns([timer], _repeat(options))[0] for _ in range(options.repeat))
    return statistics.median(map(statistics.median, repeats))


def ratio(ours: Timer, theirs: Timer, options: TuningOptions) -> float:
    """Our time over theirs."""

    def repeat() -> float:
        return median_ratio(*by_turns([ours, theirs], _repeat(options)))

    found = statistics.median(repeat() for _ in range(options.repeat))
    if found > 1:
        return found
    # Among many candidates some win by luck. So a winner is timed afresh, and is credited only
    # with what it reaches in three quarters of the repeats.
    again = sorted(repeat() for _ in range(_confirming_repeats(options)))
    return again[math.ceil(0.75 * len(again)) - 1]


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Round by round, so that a slow spell of the machine counts alike for both."""
    return statistics.median(own / other for own, other in zip(ours, theirs, strict=True))


def longest_s(kernel_s: float, options: TuningOptions) -> float:
    """What `ratio` takes for two kernels of this speed, if it confirms a winner."""
    repeat_s = max(2 * options.number * kernel_s, options.min_repeat_ms / 1000)
    return (options.repeat + _confirming_repeats(options)) * repeat_s


def _confirming_repeats(options: TuningOptions) -> int:
    return max(_FEWEST_CONFIRMING_REPEATS, options.repeat)


def _repeat(options: TuningOptions) -> Rounds:
    # Not reversed: a kernel that followed itself would find its code and scratch memory cached.
    return Rounds(options.number, math.inf, options.min_repeat_ms / 1000, reverse=False)
