"""When a request that searches for precisions is a hit."""

from tests.calibration_data import accuracy
from tests.stored import HARDWARE, HOST, build_of, new_job
from tunery.documents import JobRequest, Samples, TuningSummary
from tunery_storage.builds import build_key


def request(budget_s=60, **changes):
    usual = {"model": "m", "precision": "auto", "calibration": "c", "keep_float32": ["a", "b"]}
    return JobRequest(**usual | changes, tuning={"budget_s": budget_s})


def publish(store, wanted, **changes):
    build = build_of(store, b"code", wanted)
    build.accuracy, build.samples = accuracy(**changes), wanted.samples
    store.leases.claim(new_job(store, wanted), HARDWARE).publish(build, TuningSummary())
    return build


def hit_for(store, wanted):
    return store.builds.find_hit("p", build_key(wanted, [[]], HARDWARE, HOST.compiler), wanted)


def test_all_that_decides_the_search_is_in_the_key_and_force_searches_again(store):
    build = publish(store, request())
    for same in ({}, {"max_error": 0.01}, {"keep_float32": ["b", "a", "b"]}, {"budget_s": 600}):
        assert hit_for(store, request(**same)).build.accuracy == build.accuracy
    for other in (
        {"precision": "int8"},
        {"calibration": "d"},
        {"max_error": 0.02},
        {"keep_float32": ["a"]},
        {"force": True},
    ):
        assert hit_for(store, request(**other)) is None


def test_a_search_that_was_cut_short_gives_way_to_a_larger_budget_and_to_its_result(store):
    store.samples.add("p", Samples(id="s", inputs=[]), {})
    publish(store, request(samples="s"), cut_short_at_s=60)
    assert [bool(hit_for(store, request(budget))) for budget in (30, 60, 61)] == [True, True, False]

    whole = publish(store, request(120))

    hit = hit_for(store, request(120, samples="s"))
    assert hit.build.accuracy == whole.accuracy and not hit.is_verified
