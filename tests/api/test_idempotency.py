from concurrent.futures import ThreadPoolExecutor

from tests.api.calls import assert_problem, client_of
from tests.stored import add_model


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
