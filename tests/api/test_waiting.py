import pytest
from sqlalchemy import Engine, event

from tests.api.calls import client_of
from tests.stored import HARDWARE, HOST, add_model, new_job
from tunery.documents import Job, Waiting
from tunery_cli.jobs import _row
from tunery_cli.progress import show_progress
from tunery_cli.summaries import summary
from tunery_storage.leases import PRIVATE_QUEUE
from tunery_worker.running import take_next_job


@pytest.fixture
def projects(store):
    store.workers.register("w", HOST, 3600)
    for name in ("ours", "theirs"):
        add_model(store, name)
    return client_of(store, "ours"), client_of(store, "theirs")


def submit(api, seed=0, **fields):
    return api.post("/v1/jobs", json={"model": "m", "tuning": {"seed": seed}, **fields}).json


def waiting(api, job):
    return api.get(f"/v1/jobs/{job['id']}").json["waiting"]


def test_a_job_shows_its_place_and_nothing_else_of_other_projects(store, projects):
    ours, theirs = projects
    batch = [submit(theirs, seed) for seed in range(4)]
    job = submit(ours)
    assert job["waiting"] == {
        "place": 2,
        "reason": "turn",
        "message": "It is number 2 in the queue. It waits for its turn: 1 job starts before it.",
    }
    take_next_job(store, HOST)
    assert (waiting(ours, job)["place"], waiting(ours, job)["reason"]) == (1, "turn")
    listed = theirs.get("/v1/jobs").json["jobs"]
    assert [each["waiting"] and each["waiting"]["place"] for each in listed] == [4, 3, 2, None]
    assert take_next_job(store, HOST).job.id == job["id"]
    assert waiting(ours, job) is None and waiting(theirs, batch[1])["place"] == 1


def test_a_live_worker_on_other_hardware_is_none_for_the_job(store, projects):
    ours, _ = projects
    job, anywhere = submit(ours), submit(ours, target="x86-64-v3")
    store.workers.register("w", HOST, -1)
    other = HOST.model_copy(update={"hardware": HARDWARE.model_copy(update={"cpu": "Other"})})
    store.workers.register("other", other, 3600)
    found = waiting(ours, job)
    assert (found["place"], found["reason"]) == (1, "no_worker")
    assert HARDWARE.name in found["message"]
    assert (waiting(ours, anywhere)["place"], waiting(ours, anywhere)["reason"]) == (1, "turn")


def test_a_job_names_its_running_twin_before_any_worker_has_tried_it(store, projects):
    ours, theirs = projects
    first = submit(ours)
    take_next_job(store, HOST)
    twin, unlike, foreign = submit(ours), submit(ours, seed=1), submit(theirs)
    assert twin["waiting"]["reason"] == "identical_job"
    assert first["id"] in twin["waiting"]["message"]
    assert unlike["waiting"]["reason"] == foreign["waiting"]["reason"] == "turn"
    store.jobs.cancel("ours", first["id"])
    assert waiting(ours, twin)["reason"] == "turn"


def test_a_running_job_says_what_it_waits_for_until_it_ends(store, projects):
    ours, _ = projects
    job, lease = submit(ours), take_next_job(store, HOST)
    for stage, reason in (("waiting for cores", "cores"), ("waiting for a device", "device")):
        lease.report(stage=stage)
        assert (waiting(ours, job)["place"], waiting(ours, job)["reason"]) == (None, reason)
    store.jobs.cancel("ours", job["id"])
    assert waiting(ours, job) is None


def test_a_commands_own_job_has_no_place_in_the_queue(store, projects):
    found = waiting(projects[0], {"id": new_job(store, project="ours", queue=PRIVATE_QUEUE)})
    assert (found["place"], found["reason"]) == (None, "command")


def test_a_longer_list_takes_no_more_queries(store, projects, request):
    ours, statements = projects[0], []
    for seed in range(12):
        submit(ours, seed)
    take_next_job(store, HOST)

    def note(*arguments):
        statements.append(arguments)

    def queries(limit):
        statements.clear()
        assert all(job["waiting"] for job in ours.get(f"/v1/jobs?limit={limit}").json["jobs"])
        return len(statements)

    event.listen(Engine, "before_cursor_execute", note)
    request.addfinalizer(lambda: event.remove(Engine, "before_cursor_execute", note))
    assert queries(11) == queries(1)


def test_the_command_shows_the_place_and_a_reason_that_it_does_not_know(projects, capsys):
    job = Job.model_validate(submit(projects[0]))
    later = Waiting.model_validate({"place": 7, "reason": "quota", "message": "Over its quota."})
    moved = job.model_copy(update={"waiting": later})
    with show_progress() as progress:
        for each in (job, job, moved):
            progress.job()(each)
    lines = capsys.readouterr().err.splitlines()
    assert lines == [f"queued: {job.waiting.message}", "queued: Over its quota."]
    assert "queued (place 1, waits for its turn)" in _row(job)
    assert "queued (place 7, quota)" in _row(moved) and "Over its quota." in summary(moved)
