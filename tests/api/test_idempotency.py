from concurrent.futures import ThreadPoolExecutor

from tests.api.calls import assert_problem, client_of
from tests.stored import add_model
from tunery import JobRequest
from tunery_common.keys import json_digest
from tunery_storage.job_rows import Origin


def post(api, key, **fields):
    return api.post("/v1/jobs", json={"model": "m", **fields}, headers={"Idempotency-Key": key})


def test_a_key_makes_one_job_in_its_project_however_many_send_it(open_store, database_settings):
    store = open_store(**database_settings)
    ours, theirs = [client_of(store, "p") for _ in range(6)], client_of(store, "other")
    for project in ("p", "other"):
        add_model(store, project)

    with ThreadPoolExecutor(len(ours)) as pool:
        (job,) = {answer.json["id"] for answer in pool.map(lambda api: post(api, "k"), ours)}

    api = ours[0]
    api.post(f"/v1/jobs/{job}/cancel")
    again = post(api, "k", target="host").json
    assert (again["id"], again["state"]) == (job, "cancelled")
    assert len(api.get("/v1/jobs").json["jobs"]) == 1
    assert_problem(post(api, "k", threads=1), 422, "idempotency_key_reused", job)
    assert len({job, post(theirs, "k").json["id"], post(api, "K").json["id"]}) == 3
    for key in ("", "two words", "é", "k" * 256):
        assert_problem(post(api, key), 422, "invalid_request", "Idempotency-Key")


def test_a_key_that_was_stored_when_120_s_was_the_default_budget_still_finds_its_job(store):
    add_model(store)
    origin = Origin(idempotency_key="k", request_digest=json_digest({"model": "m"}))
    request = JobRequest(model="m", tuning={"budget_s": 120})
    job = store.jobs.create("p", request, [[]], None, "q", origin=origin)
    assert post(client_of(store, "p"), "k", tuning={"budget_s": 120}).json["id"] == job.id
