"""From single timed calls to a figure that noise does not decide."""

import math
import statistics
import time
from collections.abc import Callable

from tunery.documents import TuningOptions

Timer = Callable[[], float]  # Makes one call, and returns its seconds.

_FEWEST_CONFIRMING_REPEATS = 7


def seconds(timer: Timer, options: TuningOptions) -> float:
    return statistics.median(_repeats(timer, options.repeat, options))


def ratio(ours: Timer, theirs: Timer, options: TuningOptions) -> float:
    """Our time over theirs. The calls take turns, so noise strikes both alike."""

    def duel() -> float:
        return ours() / theirs()

    found = statistics.median(_repeats(duel, options.repeat, options))
    if found > 1:
        return found
    # Among many candidates some win by luck. So a winner is timed afresh, and is credited only
    # with what it reaches in three quarters of the repeats.
    again = sorted(_repeats(duel, _confirming_repeats(options), options))
    return again[math.ceil(0.75 * len(again)) - 1]


def longest_s(kernel_s: float, options: TuningOptions) -> float:
    """What `ratio` takes for two kernels of this speed, if it confirms a winner."""
    repeat_s = max(2 * options.number * kernel_s, options.min_repeat_ms / 1000)
    return (options.repeat + _confirming_repeats(options)) * repeat_s


def _confirming_repeats(options: TuningOptions) -> int:
    return max(_FEWEST_CONFIRMING_REPEATS, options.repeat)


def _repeats(measure: Timer, count: int, options: TuningOptions) -> list[float]:
    medians = []
    for _ in range(count):
        end, results = time.perf_counter() + options.min_repeat_ms / 1000, list[float]()
        while len(results) < options.number or time.perf_counter() < end:
            results.append(measure())
        medians.append(statistics.median(results))
    return medians
