"""Releases over HTTP, with made-up artifacts."""

import os
import pwd

import pytest

from tests.api.calls import assert_problem, client_of
from tests.stored import HARDWARE, HOST, overwrite, succeeded_job

URL = "/v1/releases/fraud"


@pytest.fixture
def api(store):
    api = client_of(store)
    api.token, secret = store.tokens.create("p", "writer", "nightly")
    api.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {secret}"
    return api


def bundled(store, content, **fields):
    return succeeded_job(store, content, name="bundle.tar.gz", **fields)[0]


def post(api, route, key=None, **body):
    return api.post(route, json=body, headers={"Idempotency-Key": key} if key else {})


def test_a_cache_hit_is_gated_and_released_once_however_often_it_is_sent(store, api):
    store.workers.register("w", HOST, 60)
    bundled(store, b"code")
    wanted = {"model": "m", "release": "fraud"}

    held = post(api, "/v1/jobs", **wanted, gates={"min_speedup": 1}).json
    assert (held["cache"], held["release_version"]) == ("hit", None)
    assert held["gates"] == {"min_speedup": 1} and "is unknown" in held["failed_gates"][0]
    assert_problem(api.get(URL), 404, "release_not_found")
    assert_problem(post(api, f"{URL}/promote", jobs=[held["id"]]), 409, "gate_failed", "unknown")

    first, again = (post(api, "/v1/jobs", "k", **wanted).json for _ in range(2))
    assert first == again and (first["cache"], first["release_version"]) == ("hit", 1)
    (move,) = api.get(f"{URL}/history").json["moves"]
    assert move["jobs"] == {"host": first["id"]}
    assert move["moved_by"] == {"name": "nightly", "token": api.token.id}
    assert api.get(f"/v1/jobs/{first['id']}/logs").json["lines"][-1]["message"].endswith("fraud@1.")
    assert_problem(api.delete(f"/v1/jobs/{first['id']}"), 409, "in_use", "fraud@1")


def test_each_target_has_one_url_that_follows_the_release(store, api):
    reader = client_of(store, "p", "reader")
    bundled(store, b"one", release="fraud")
    bundled(store, b"for the pi", release="fraud", target="pi")
    host, pi = (each["url"] for each in reader.get(URL).json["targets"])
    (first,) = (each["url"] for each in reader.get(f"{URL}@1").json["targets"])

    def fetched(*urls):
        return [reader.get(url, follow_redirects=True).data for url in urls]

    bundled(store, b"two", release="fraud")
    assert fetched(host, pi, first) == [b"two", b"for the pi", b"one"]
    post(api, f"{URL}/rollback")
    assert fetched(host, host.replace("/host/", f"/{HARDWARE.name}/")) == [b"one", b"one"]
    assert host == f"http://localhost{URL}/targets/host/bundle.tar.gz"
    assert reader.get(host).headers["Cache-Control"] == "no-store"
    assert_problem(reader.get(host.replace("/host/", "/mars/")), 404, "target_not_found", "'pi'")
    assert_problem(reader.get(f"{host}x"), 404, "artifact_not_found", "'bundle.tar.gz'")
    assert_problem(reader.get(f"{URL}@0"), 404, "version_not_found")


def test_a_key_moves_a_release_once_even_if_it_has_moved_on(store, api):
    jobs = [bundled(store, b"code") for _ in range(3)]
    for number in (0, 1, 2, 0):
        answer = post(api, f"{URL}/promote", f"k{number}", jobs=[jobs[number]]).json
    assert (answer["version"], answer["current"]) == (1, 3)
    assert [post(api, f"{URL}/rollback", "back").json["version"] for _ in range(2)] == [2, 2]
    assert_problem(post(api, f"{URL}/rollback", "k0"), 422, "idempotency_key_reused")


def test_what_cannot_be_released_is_refused_by_its_cause(store, api):
    job, build = succeeded_job(store, b"code")
    for name in ("two words", "a@1", "-a", "é", "a" * 65, "0" * 32):
        refusals = (
            post(api, f"/v1/releases/{name}/promote", jobs=[job]),
            post(api, "/v1/jobs", model="m", release=name),
        )
        for refusal in refusals:
            assert_problem(refusal, 422, "invalid_request", repr(name))
    queued = post(api, "/v1/jobs", model="m").json["id"]
    assert_problem(post(api, f"{URL}/promote", jobs=[job, queued]), 409, "job_unfinished", queued)
    too_slow = post(api, f"{URL}/promote", jobs=[job], gates={"max_latency_ms": 0.5})
    assert_problem(too_slow, 409, "gate_failed", "may be 0.5 ms")
    assert_problem(post(api, f"{URL}/rollback"), 404, "release_not_found")
    overwrite(store, build.files["model.so"], b"damaged")
    assert_problem(post(api, f"{URL}/promote", jobs=[job]), 410, "blob_damaged")
    assert api.get("/v1/releases").json == {"releases": [], "next": None}


def test_another_project_neither_sees_a_release_nor_shares_its_name(store, api):
    other, ours = client_of(store, "other"), bundled(store, b"ours", release="fraud")
    for route in ("", "@1", "/history", "/targets/host/bundle.tar.gz"):
        assert_problem(other.get(URL + route), 404, "release_not_found")
    for answer in (post(other, f"{URL}/rollback"), post(other, f"{URL}/prune", keep=0)):
        assert_problem(answer, 404, "release_not_found")
    assert_problem(other.delete(URL), 404, "release_not_found")
    assert_problem(post(other, f"{URL}/promote", jobs=[ours]), 404, "job_not_found")
    assert other.get("/v1/releases").json["releases"] == []

    theirs = bundled(store, b"theirs", project="other", release="fraud")

    for client, job in ((api, ours), (other, theirs)):
        assert [move["jobs"] for move in client.get(f"{URL}/history").json["moves"]] == [
            {"host": job}
        ]


def test_lists_go_on_page_by_page(store, api):
    for name in ("fraud", "b", "fraud", "a", "fraud"):
        bundled(store, b"code", release=name)

    def listed(route, kind, field):
        pages = [api.get(route, query_string={"limit": 2}).json]
        pages.append(api.get(route, query_string={"limit": 2, "after": pages[0]["next"]}).json)
        assert pages[1]["next"] is None
        return [each[field] for page in pages for each in page[kind]]

    assert listed("/v1/releases", "releases", "name") == ["a", "b", "fraud"]
    assert listed(f"{URL}/history", "moves", "version") == [3, 2, 1]


def test_with_no_tokens_the_history_names_the_account(store):
    job = bundled(store, b"code", project="default")
    release = post(client_of(store), f"{URL}/promote", jobs=[job]).json
    assert release["moved_by"] == {"name": pwd.getpwuid(os.geteuid()).pw_name, "token": None}
