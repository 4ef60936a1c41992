import itertools
import random
import time

import pytest

from tests.tuning import SMALL
from tunery.documents import TuningOptions
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.kernel_bench import CheckedKernel, KernelBench
from tunery_compiler.workloads.signature import TensorType

SINGLE_CALLS = TuningOptions(min_repeat_ms=0)


def scripted(*seconds, then):
    return itertools.chain(seconds, itertools.repeat(then)).__next__


@pytest.mark.parametrize(("number", "repeat"), [(1, 1), (4, 1), (3, 5)])
def test_number_and_repeat_count_the_calls(number, repeat):
    calls, options = [], TuningOptions(number=number, repeat=repeat, min_repeat_ms=0)
    timing.seconds(lambda: calls.append(1) or 1.0, options)
    assert len(calls) == number * repeat


@pytest.mark.parametrize(
    ("rounds", "order"),
    [
        (timing.Rounds(3, 9, duration_s=0), "abbaab"),
        (timing.Rounds(1, 2, duration_s=600), "abba"),
        (timing.Rounds(3, 9, duration_s=600, limit_s=0), "ab"),
        (timing.Rounds(2, 2, duration_s=0, reverse=False), "abab"),
    ],
)
def test_timers_take_turns_and_each_keeps_its_own_readings(rounds, order):
    calls = []
    readings = timing.by_turns([lambda n=name: calls.append(n) or n for name in "ab"], rounds)
    assert "".join(calls) == order and readings == [[name] * (len(order) // 2) for name in "ab"]


def test_a_repeat_lasts_at_least_min_repeat_ms():
    start = time.perf_counter()
    timing.seconds(lambda: 1.0, TuningOptions(repeat=2, min_repeat_ms=100))
    assert time.perf_counter() - start >= 0.2


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (scripted(0.5, 0.5, 0.5, then=1.2), 1.2),
        (scripted(*[0.5] * 8, then=1.01), 1.01),
        (scripted(0.9, 0.9, 0.9, 5.0, then=0.9), 0.9),
    ],
    ids=["lucky at first", "unsteady", "one slow repeat"],
)
def test_a_winner_is_timed_again_beside_the_old_one(ours, expected):
    assert timing.ratio(ours, lambda: 1.0, SINGLE_CALLS) == expected


def test_noise_rarely_crowns_a_slower_kernel_and_drift_never():
    draw = random.Random(0)

    def noisy(seconds):
        return lambda: seconds * draw.lognormvariate(0, 0.1)

    assert sum(timing.ratio(noisy(1.05), noisy(1), SINGLE_CALLS) < 1 for _ in range(500)) <= 5
    assert sum(timing.ratio(noisy(0.75), noisy(1), SINGLE_CALLS) < 1 for _ in range(500)) >= 490
    speed = (0.99**n for n in itertools.count())
    assert timing.ratio(lambda: 1.05 * next(speed), lambda: next(speed), SINGLE_CALLS) > 1


@pytest.mark.parametrize("flush", [True, False])
def test_the_cache_flush_gives_each_call_other_weights(flush, monkeypatch):
    addresses = []

    def time_once(_, data, weights):
        addresses.append(weights(TensorType((64,), "float32")).ctypes.data)
        return 1.0

    monkeypatch.setattr(CheckedKernel, "time_once", time_once)
    KernelBench(TuningOptions(min_repeat_ms=0, enable_cpu_cache_flush=flush)).seconds(SMALL.default)
    assert len(set(addresses)) == (3 if flush else 1)
