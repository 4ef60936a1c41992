import pytest

from tunery import GateError, Gates, Job
from tunery.documents import Speed, Verification

FAST = Job.model_construct(
    latency_ms=10, speed=Speed(speedup=1.5), verification=Verification(status="passed")
)
NOT_RUN = Job.model_construct(
    latency_ms=None,
    speed=Speed(not_compared="the target has no device"),
    verification=Verification(host_check={"status": "passed"}),
)
ALL = {"max_latency_ms": 10, "min_speedup": 1.5, "require_verified": True}


@pytest.mark.parametrize(
    ("job", "gates", "words"),
    [
        (FAST, ALL | {"max_latency_ms": 9.99}, ["10 ms, and may be 9.99 ms"]),
        (FAST, ALL | {"min_speedup": 1.51}, ["1.5x, and must be 1.51x"]),
        (NOT_RUN, ALL, ["has not been run", "has no device", "not been verified"]),
    ],
)
def test_each_gate_fails_on_a_worse_figure_or_a_missing_one(job, gates, words):
    Gates(**ALL).check(FAST)
    Gates().check(job)
    with pytest.raises(GateError) as raised:
        Gates(**gates).check(job)
    assert all(w in failure for w, failure in zip(words, raised.value.failures, strict=True))


@pytest.mark.parametrize(
    "fields", [{"max_latency": 1}, {"min_speedup": float("nan")}, {"min_speedup": 0}]
)
def test_a_gate_that_could_never_fail_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Gates(**fields)
