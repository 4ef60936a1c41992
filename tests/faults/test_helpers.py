"""Two real workers on one job. Each takes itself for another machine."""

import psutil
import pytest

from tests.commands import have_ended, wait_for
from tests.faults.rig import Rig

MACHINES = ("a", "b")


def two_workers(folder, **settings):
    with Rig(folder, **settings) as rig:
        rig.serve(workers=0)
        workers = []
        for name in MACHINES:
            own = {"MACHINE": name, "TUNERY_LOCK_DIR": str(folder / f"locks-{name}")}
            workers.append(rig.start_worker(name, rig.home, **own))
        wait_for(
            lambda: [t["workers"] for t in rig.get("/v1/targets").json()["targets"][:1]] == [2]
        )
        yield rig
        for worker in workers:  # Side by side, since each takes seconds.
            worker.terminate()


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    yield from two_workers(tmp_path_factory.mktemp("rig"))


@pytest.fixture
def real_stack(tmp_path, postgres, redis, minio):
    yield from two_workers(
        tmp_path, **postgres.new_settings(), **redis.new_settings(), **minio.new_settings()
    )


def start_together(rig, **tuning):
    """The job, and then the machine and the child of its worker and of its helper.

    Each child waits with a workload claimed.
    """
    rig.close_gates(*(f"{name} has claims" for name in MACHINES))
    job = rig.submit(layers=3, **tuning)
    children = {name: rig.reach(f"{name} has claims") for name in MACHINES}
    (helper,) = (n for n in MACHINES if "helping started" in log_of(rig, n, job))
    (owner,) = set(MACHINES) - {helper}
    return job, (owner, children[owner]), (helper, children[helper])


def log_of(rig, machine, job):
    return "".join(line for line in (rig.folder / f"{machine}.log").open() if job in line)


def trials(rig):
    return {record for record in rig.records() if record[1] != "plan"}


def test_a_helpers_trials_count_and_its_death_costs_only_its_unfinished_one(real_stack):
    rig = real_stack
    job, (owner, _), (helper, child) = start_together(rig, trials=6)
    rig.close_gates("after a trial")
    rig.open_gate(f"{helper} has claims")
    rig.reach("after a trial")
    rig.close_gates(f"{helper} has claims")
    rig.open_gate("after a trial")
    rig.reach(f"{helper} has claims")
    helped = trials(rig)

    child.parent().kill()
    rig.open_gate(f"{owner} has claims")

    ended = rig.assert_has_recovered(job, helped)
    assert len(helped) == 1 and len(trials(rig)) == ended.tuning.trials == 6
    assert (ended.attempts, ended.tuning.reused) == (1, 0)
    assert ended.tuning.tuned == len({key for key, *_ in trials(rig)})


def test_the_trial_limit_holds_across_both(embedded):
    rig, before = embedded, trials(embedded)
    job, *_ = start_together(rig, trials=9)
    for name in MACHINES:
        rig.open_gate(f"{name} has claims")

    ended = rig.assert_has_recovered(job)
    assert len(trials(rig) - before) == ended.tuning.trials == 9
    log = rig.get(f"/v1/jobs/{job}/logs").text
    assert "Tuning stopped because it reached its limit of trials." in log


def test_a_helper_leaves_for_a_waiting_job_and_comes_back_and_a_cancel_stops_it(embedded):
    rig = embedded
    job, (_, owners), (helper, helpers) = start_together(rig, budget_s=300)
    rig.close_gates(f"{helper} has claims")  # It forgets the child that is there now.

    other = rig.ended(rig.submit(trials=0))

    assert other.state == "succeeded" and have_ended(helpers)
    assert "job succeeded" in log_of(rig, helper, other.id)
    helpers = rig.reach(f"{helper} has claims")

    rig.client.cancel(job)

    wait_for(lambda: not any(psutil.pid_exists(child.pid) for child in (owners, helpers)))
    for name in MACHINES:
        rig.open_gate(f"{name} has claims")
    rig.assert_is_tidy()
