"""A real worker, with a message for each job. The jobs have no files, so each ends at once."""

import subprocess

from tests.api.calls import client_of
from tests.commands import wait_for
from tests.stored import HOST, add_model
from tunery_common.processes import module_command


def test_jobs_start_in_the_order_of_their_places_and_not_of_their_messages(store):
    store.workers.register("gone", HOST, -1)
    apis = {project: client_of(store, project) for project in "abc"}
    for project, count in zip(apis, (8, 1, 3), strict=True):
        add_model(store, project)
        for seed in range(count):
            apis[project].post("/v1/jobs", json={"model": "m", "tuning": {"seed": seed}})

    def jobs():
        return [(p, job) for p, api in apis.items() for job in api.get("/v1/jobs").json["jobs"]]

    placed = sorted(jobs(), key=lambda each: each[1]["waiting"]["place"])
    assert "".join(project for project, _ in placed) == "abcacacaaaaa"
    with subprocess.Popen(module_command("tunery_cli", "worker")) as worker:
        try:
            wait_for(lambda: all(job["finished_at"] for _, job in jobs()))
        finally:
            worker.terminate()
    ended = sorted(jobs(), key=lambda each: store.jobs.get(each[0], each[1]["id"]).finished_at)
    assert [job["id"] for _, job in ended] == [job["id"] for _, job in placed]
