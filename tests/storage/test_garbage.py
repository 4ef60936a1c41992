import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import update

from tests.records import record, subject
from tests.stored import HARDWARE, add_model, build_of, new_job, put, succeeded_job
from tunery.documents import JobRequest, TuningSummary
from tunery.errors import ConflictError, DamagedError, NotFoundError
from tunery_storage import garbage, tables
from tunery_storage.garbage import Collected, collect_garbage

REQUEST = JobRequest(model="m")


def is_stored(store, blob):
    return store.blobs.path(blob.sha256).exists()


def test_a_blob_goes_with_the_last_job_or_upload_of_any_project_that_has_it(store):
    ours, build = succeeded_job(store, b"code")
    theirs, _ = succeeded_job(store, b"code", project="other")
    weights = add_model(store, name="big", content=b"weights")
    add_model(store, "other", "big", content=b"weights")
    store.records.add("p", record(1, 1.0))

    store.jobs.delete("p", ours)
    store.models.delete("p", "big")
    assert collect_garbage(store, None) == Collected()
    store.jobs.delete("other", theirs)
    store.models.delete("other", "big")

    assert collect_garbage(store, None, dry_run=True) == Collected(blobs=2, bytes=11)
    assert is_stored(store, weights)
    assert collect_garbage(store, None) == Collected(blobs=2, bytes=11)
    assert not is_stored(store, weights) and not is_stored(store, build.files["model.so"])
    assert store.builds.find_hit("p", build.key, REQUEST) is None
    assert store.records.history("p", [key := subject().key])[key].records


def test_the_service_removes_a_file_within_a_day_of_its_last_rows_deletion(store):
    def collect_after(hours):
        with store.database.transaction() as connection:
            earlier = tables.blobs.c.released_at - hours * 3600
            connection.execute(update(tables.blobs).values(released_at=earlier))
        return collect_garbage(store, None, grace_s=store.settings.gc_grace_s).blobs

    jobs = [succeeded_job(store, b"code", project)[0] for project in ("p", "other")]
    add_model(store, name="big", content=b"weights")
    store.jobs.delete("p", jobs[0])
    store.models.delete("p", "big")
    assert (collect_after(19), collect_after(2), collect_after(100)) == (0, 1, 0)
    store.jobs.delete("other", jobs[1])
    assert (collect_after(19), collect_after(2)) == (0, 1)


def test_a_row_that_is_deleted_in_the_middle_of_a_collection_leaves_its_files(store, monkeypatch):
    job, build = succeeded_job(store, b"code")
    walk = garbage._Collection._walk_jobs
    monkeypatch.setattr(
        garbage._Collection, "_walk_jobs", lambda self: (store.jobs.delete("p", job), walk(self))
    )
    assert collect_garbage(store, None, grace_s=3600).blobs == 0
    assert store.files.are_sound(build.files.values())


def test_retention_spares_what_is_young_or_unfinished(store, monkeypatch):
    monkeypatch.setattr(garbage, "_ROWS_AT_ONCE", 2)
    old = [succeeded_job(store, b"old %d" % n)[0] for n in range(5)]
    add_model(store, name="unused", content=b"unused")
    needed = add_model(store, name="needed", content=b"needed")
    waiting = new_job(store, JobRequest(model="needed"))
    with store.database.transaction() as connection:
        connection.execute(update(tables.models).values(used_at=1.0))
        connection.execute(update(tables.jobs).values(created_at=1.0))
        connection.execute(update(tables.jobs).filter_by(state="succeeded").values(finished_at=1.0))
    young, build = succeeded_job(store, b"young")

    expected = Collected(jobs=5, uploads=1, blobs=6, bytes=31)
    assert collect_garbage(store, 3600, dry_run=True) == collect_garbage(store, 3600) == expected

    assert [store.jobs.get("p", job).state for job in (waiting, young)] == ["queued", "succeeded"]
    assert is_stored(store, needed) and store.builds.find_hit("p", build.key, REQUEST)
    with pytest.raises(NotFoundError):
        store.jobs.get("p", old[0])


def test_a_running_jobs_files_stay_and_a_killed_jobs_go_later(store):
    model = add_model(store, content=b"model")
    lease = store.leases.claim(new_job(store), HARDWARE)
    build, orphan = build_of(store, b"code"), put(store, b"half an artifact")
    with pytest.raises(ConflictError, match=lease.job.id):
        store.models.delete("p", "m")

    assert collect_garbage(store, 0) == Collected()
    lease.publish(build, TuningSummary())
    with store.database.transaction() as connection:
        connection.execute(update(tables.blobs).values(kept_until=1.0))
    collect_garbage(store, None)

    assert store.files.are_sound([model, *build.files.values()]) and not is_stored(store, orphan)


@pytest.mark.parametrize("comeback", ["hit", "build", "upload"])
def test_garbage_that_is_named_again_in_the_middle_of_a_collection_stays(
    store, monkeypatch, comeback
):
    job, build = succeeded_job(store, b"code")
    hit = store.builds.find_hit("p", build.key, REQUEST)
    store.jobs.delete("p", job)
    remove = store.files.remove
    name_again = {
        "hit": lambda: store.jobs.create("p", REQUEST, [[]], None, "q", hit),
        "build": lambda: succeeded_job(store, b"code"),
        "upload": lambda: add_model(store, name="same", content=b"code"),
    }[comeback]
    monkeypatch.setattr(store.files, "remove", lambda *blob: (name_again(), remove(*blob))[1])

    assert collect_garbage(store, None).blobs == 0
    assert store.files.are_sound(build.files.values())


def test_a_slow_collection_spares_what_another_removed_and_a_job_stored_again(store, monkeypatch):
    job, build = succeeded_job(store, b"code")
    store.jobs.delete("p", job)
    remove = store.files.remove

    def overtaken(*blob):
        assert remove(*blob)
        succeeded_job(store, b"code")
        return remove(*blob)

    monkeypatch.setattr(store.files, "remove", overtaken)
    assert collect_garbage(store, None).blobs == 0
    assert store.files.are_sound(build.files.values())


def test_a_slow_writer_does_not_vouch_for_a_blob_that_was_collected(store, monkeypatch):
    stamp = store.blobs.stamp

    def overtaken(blob):
        found = stamp(blob)
        monkeypatch.undo()
        store.jobs.delete("p", succeeded_job(store, b"code")[0])
        assert collect_garbage(store, None).blobs == 1
        with monkeypatch.context() as killed, pytest.raises(SystemExit):
            killed.setattr(store.blobs, "put", lambda *_: sys.exit())
            put(store, b"code")  # It leaves a row, and no file.
        return found

    monkeypatch.setattr(store.blobs, "stamp", overtaken)
    with pytest.raises(DamagedError):
        succeeded_job(store, b"code")


def test_no_row_can_name_a_blob_that_has_been_collected(store):
    job, build = succeeded_job(store, b"code")
    hit = store.builds.find_hit("p", build.key, REQUEST)
    store.jobs.delete("p", job)
    collect_garbage(store, None)

    with pytest.raises(DamagedError):
        store.jobs.create("p", REQUEST, [[]], None, "q", hit)
    with pytest.raises(DamagedError):
        store.leases.claim(new_job(store), HARDWARE).publish(build, TuningSummary())


def test_collections_beside_jobs_that_share_their_files(store):
    done = threading.Event()

    def collect():
        removed = 0
        while not done.is_set():
            removed += collect_garbage(store, None).blobs
        return removed

    def work(seed):
        chance, checked = random.Random(seed), 0
        for _ in range(30):
            with contextlib.suppress(DamagedError):  # A worker would store it again.
                job, build = succeeded_job(store, b"code %d" % chance.randrange(3))
                assert is_stored(store, build.files["model.so"])
                store.jobs.delete("p", job)
                checked += 1
        return checked

    with ThreadPoolExecutor(4) as pool:
        collectors = [pool.submit(collect) for _ in range(2)]
        try:
            checked = sum(pool.map(work, range(2)))
        finally:
            done.set()
    assert checked > 30 and sum(each.result() for each in collectors) > 0
