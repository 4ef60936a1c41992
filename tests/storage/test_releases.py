"""How a release moves, and what it keeps. Each test runs on SQLite and on PostgreSQL."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stored import CI, HARDWARE, build_of, new_job, running_job, succeeded_job
from tunery.documents import JobError, JobRequest, TuningSummary
from tunery.documents.releases import (
    HistoryRequest,
    Promotion,
    Reference,
    ReleasePruning,
    Rollback,
)
from tunery.errors import ConflictError, InputError, NotFoundError
from tunery_storage import garbage, release_moves
from tunery_storage.garbage import collect_garbage
from tunery_storage.leases import LeaseLost
from tunery_storage.release_moves import Mover

BY_CI = Mover(moved_by=CI)


def job(store, content=b"code", **fields):
    return succeeded_job(store, content, **fields)[0]


def promote(store, *jobs, name="fraud", **fields):
    return store.releases.promote("p", name, Promotion(jobs=jobs, **fields), BY_CI)


def roll_back(store, to=None):
    return store.releases.roll_back("p", "fraud", Rollback(to=to), BY_CI).version


def jobs_of(store, text="fraud"):
    return {each.name: each.job for each in store.releases.get("p", Reference.of(text)).targets}


def history(store):
    return store.releases.history("p", "fraud", HistoryRequest()).moves[::-1]


def at_once(*calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (barrier.wait(), call())[1], calls))


def test_only_a_job_that_succeeds_and_passes_its_gates_moves_the_release(store):
    first = job(store, release="fraud", gates={"max_latency_ms": 1, "require_verified": True})
    slow = job(store, release="fraud", gates={"max_latency_ms": 0.9})
    running_job(store, release="fraud").fail(JobError(code="c", message="It failed."))
    store.jobs.cancel("p", (cancelled := running_job(store, release="fraud")).job.id)
    with pytest.raises(LeaseLost):
        cancelled.publish(build_of(store, b"late"), TuningSummary())

    assert jobs_of(store) == {"host": first} and len(history(store)) == 1
    passed, held = (store.jobs.get("p", each).public() for each in (first, slow))
    assert (passed.release_version, passed.failed_gates) == (1, [])
    assert held.release_version is None and "may be 0.9 ms" in held.failed_gates[0]
    for refused, words in [(slow, "may be 0.9 ms"), (cancelled.job.id, "is cancelled")]:
        with pytest.raises(ConflictError, match=words):
            promote(store, refused, name="other")
    with pytest.raises(NotFoundError, match="no release 'other'"):
        jobs_of(store, "other")


def test_a_job_that_ends_after_a_later_one_replaces_nothing(store):
    slow, for_another = (running_job(store, target=t, release="fraud") for t in ("host", "pi"))
    later = job(store, release="fraud")

    for lease in (slow, for_another):
        lease.publish(build_of(store, b"old"), TuningSummary())

    assert jobs_of(store) == {"host": later, "pi": for_another.job.id}
    overtaken = store.jobs.get("p", slow.job.id)
    assert overtaken.release_version is None and later in overtaken.warnings[0]
    assert promote(store, slow.job.id).version == 3  # Whoever promotes it means it.


def test_rollbacks_retrace_the_versions_and_skip_one_that_was_rolled_back(store):
    jobs = [job(store, release="fraud") for _ in range(3)]
    assert roll_back(store) == 2
    job(store, release="fraud")

    assert [roll_back(store), roll_back(store)] == [2, 1]
    with pytest.raises(ConflictError, match="fraud@1 has no earlier version"):
        roll_back(store)
    assert [roll_back(store, to=3), roll_back(store, to=3)] == [3, 3]
    with pytest.raises(NotFoundError, match=r"no version 5\. The last is 4"):
        roll_back(store, to=5)

    assert jobs_of(store) == {"host": jobs[2]} and jobs_of(store, "fraud@1") == {"host": jobs[0]}
    assert [move.version for move in history(store)] == [1, 2, 3, 2, 4, 2, 1, 3]


def test_a_version_has_a_job_for_each_target_and_keeps_those_that_it_does_not_replace(store):
    host, pi, newer = job(store), job(store, target="pi"), job(store, target="pi")
    assert promote(store, host, pi).version == promote(store, pi).version == 1
    promote(store, newer)
    assert jobs_of(store) == {"host": host, "pi": newer}
    with pytest.raises(InputError, match="both for 'pi'"):
        promote(store, pi, newer)

    # The workers' own hardware, asked for by its name.
    request = JobRequest(model="m", target=HARDWARE.name, release="fraud")
    lease = store.leases.claim(new_job(store, request), HARDWARE)
    lease.publish(build_of(store, b"code"), TuningSummary())
    assert jobs_of(store) == {"host": lease.job.id, "pi": newer}

    promote(store, newer, drop_others=True)
    assert jobs_of(store) == {"pi": newer}


def test_promotions_at_once_take_turns_and_the_last_is_current(store):
    ready = [job(store) for _ in range(4)]
    leases = [running_job(store, target=f"board{n}", release="fraud") for n in range(4)]
    build = build_of(store, b"code")

    answers = at_once(
        *(lambda each=each: promote(store, each) for each in ready),
        *(lambda each=each: each.publish(build, TuningSummary()) for each in leases),
    )

    moves = history(store)
    assert [(move.version, move.replaced) for move in moves] == [
        (n + 1, n or None) for n in range(8)
    ]
    winner, _ = max(zip(ready, answers, strict=False), key=lambda each: each[1].version)
    assert jobs_of(store) == {"host": winner} | {each.job.target: each.job.id for each in leases}
    assert sorted(at_once(*[lambda: roll_back(store)] * 3)) == [5, 6, 7]


def test_no_version_is_collected_or_deleted_until_it_is_pruned(store):
    made = [succeeded_job(store, b"code%d" % n, release="fraud") for n in range(4)]
    job(store, b"in no release")
    roll_back(store)
    store.models.delete("p", "m")

    def stored():
        return [store.files.are_sound(build.files.values()) for _, build in made]

    assert collect_garbage(store, 0, dry_run=True).jobs == collect_garbage(store, 0).jobs == 1
    for number, (each, _) in enumerate(made, 1):
        with pytest.raises(ConflictError, match=f"fraud@{number}"):
            store.jobs.delete("p", each)
    with pytest.raises(ConflictError, match="Prune them first"):
        store.releases.delete("p", "fraud")
    assert stored() == [True] * 4

    for dry_run in (True, False):
        pruned = store.releases.prune("p", "fraud", ReleasePruning(keep=1, dry_run=dry_run))
        assert (pruned.removed, pruned.kept) == ([1, 4], [2, 3])
    assert collect_garbage(store, 0).jobs == 2 and stored() == [False, True, True, False]
    assert [move.is_pruned for move in history(store)] == [True, False, False, True, False]
    with pytest.raises(NotFoundError, match="has been pruned"):
        roll_back(store, to=1)
    assert roll_back(store) == 2 and store.releases.get("p", Reference("fraud")).previous is None
    assert promote(store, made[2][0]).version == 5

    store.releases.prune("p", "fraud", ReleasePruning(keep=0))
    store.releases.delete("p", "fraud")
    assert collect_garbage(store, 0).jobs == 2 and stored() == [False] * 4


def test_a_job_that_is_released_in_the_middle_of_a_collection_keeps_its_files(store, monkeypatch):
    released, build = succeeded_job(store, b"code")
    walk = garbage._Collection._walk

    def walk_and_promote(self, table, *columns):
        for rows in walk(self, table, *columns):
            if table.name == "jobs":
                promote(store, released)
            yield rows

    monkeypatch.setattr(garbage._Collection, "_walk", walk_and_promote)
    assert collect_garbage(store, 0).jobs == 0
    assert jobs_of(store) == {"host": released} and store.files.are_sound(build.files.values())


def test_a_deletion_waits_for_a_promotion_that_has_begun(store, monkeypatch):
    wanted, check = job(store), release_moves._check_releasable
    with ThreadPoolExecutor(1) as pool:
        deletions = []

        def check_and_delete(*arguments):
            deletions.append(pool.submit(store.jobs.delete, "p", wanted))
            with contextlib.suppress(TimeoutError):
                deletions[0].exception(timeout=0.3)
            check(*arguments)

        monkeypatch.setattr(release_moves, "_check_releasable", check_and_delete)
        promote(store, wanted)

    assert deletions[0].exception().code == "in_use" and jobs_of(store) == {"host": wanted}
