"""What each release stored must open whole. These archives are never rewritten."""

import contextlib
import hashlib
import io
import json
import shutil
import tarfile
import threading

import numpy as np
import pytest
from sqlalchemy import MetaData, insert, select, text

import tunery
from tests.api.calls import client_of
from tests.releases.archives import ARCHIVES, only
from tests.stored import HOST
from tests.tar_files import untar
from tunery.errors import InputError
from tunery_common.host_cpu import cpu_features
from tunery_storage.database import Database
from tunery_storage.garbage import collect_garbage
from tunery_storage.migrations import HEAD, migrate
from tunery_worker.running import run_attempt


@contextlib.contextmanager
def connected(url):
    with contextlib.closing(Database(url)) as database, database.transaction() as connection:
        yield connection


def revision_of(saved):
    with connected(f"sqlite:///{saved / 'tunery.db'}") as connection:
        return connection.scalar(text("SELECT * FROM alembic_version"))


def copy_to_postgresql(saved, url):
    """In the tables of its own time, so that the migrations since then run there too."""
    with contextlib.closing(Database(url)) as database:
        migrate(database, revision_of(saved))
    with connected(f"sqlite:///{saved / 'tunery.db'}") as old, connected(url) as new:
        (then := MetaData()).reflect(old, only=lambda name, _: name != "alembic_version")
        for table in then.tables.values():
            columns = [c for c in table.c if (table.name, c.name) != ("builds", "id")]  # A serial.
            if rows := old.execute(select(*columns)).mappings().all():
                new.execute(insert(table), rows)


def within(now, then):
    """`now`, without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: within(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list) and isinstance(then, list):
        return [*map(within, now, then), *now[len(then) :]]
    return now


def stored_part(fields):
    """What a job waits for is not stored. It depends on the workers that are live."""
    return {name: value for name, value in fields.items() if name != "waiting"}


def deleted_models(saved):
    """The project `speech` deleted one, and so left a blob to collect. All others are in use."""
    return int("speech" in json.loads((saved / "answers.json").read_text()))


def lines(content):
    return [json.loads(line) for line in content.splitlines()]


def test_a_database_gives_the_same_answers_and_files(saved, open_store, database_settings):
    if database_settings:
        copy_to_postgresql(saved, database_settings["TUNERY_DATABASE_URL"])
    store, answers = (
        open_store(**database_settings),
        json.loads((saved / "answers.json").read_text(), object_hook=stored_part),
    )
    assert collect_garbage(store, None).blobs == deleted_models(saved)
    api = client_of(store)

    for project in filter(None, (answers.get("speech"), answers)):
        api.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {project['token']}"
        for route, then in project["routes"].items():
            now = api.get(route).json
            assert within(now, then) == then, route
            for file in now.get("artifacts", []):
                assert hashlib.sha256(api.get(file["url"]).data).hexdigest() == file["sha256"]
    records = lines((saved / "records.jsonl").read_bytes())
    assert within(lines(api.get("/v1/records/export").data), records) == records


def test_a_stored_job_can_be_released_and_a_model_keeps_its_name(
    saved, open_store, database_settings
):
    if database_settings:
        copy_to_postgresql(saved, database_settings["TUNERY_DATABASE_URL"])
    store = open_store(**database_settings)
    api = client_of(store, "vision")
    (model,) = api.get("/v1/models").json["models"]
    assert model["names"][-1:] == [model["name"]] * bool(model["name"])
    job = api.get("/v1/jobs?state=succeeded").json["jobs"][-1]["id"]
    files = api.get(f"/v1/jobs/{job}/artifacts").json["artifacts"]

    release = api.post("/v1/releases/stored/promote", json={"jobs": [job]}).json
    assert collect_garbage(store, 0).jobs

    for file in files:
        url = f"/v1/releases/stored/targets/{release['targets'][0]['name']}/{file['name']}"
        content = api.get(url, follow_redirects=True).data
        assert hashlib.sha256(content).hexdigest() == file["sha256"]


@only(ARCHIVES[:3])
@pytest.mark.parametrize("old_worker_s", [0, 60], ids=["stopped", "running"])
def test_no_artifact_of_the_first_release_is_a_hit(saved, open_store, old_worker_s):
    """Its compiler had faults that verification did not see."""
    store = open_store()
    store.workers.register("old", store.workers.statuses()[0].host, old_worker_s)
    api = client_of(store, "vision")
    (model,) = api.get("/v1/models").json["models"]
    again = api.post("/v1/jobs", json={"model": model["id"], "threads": 1, "target": "x86-64-v3"})
    assert (again.json["state"], again.json["cache"]) == ("queued", "miss")


def test_a_backup_from_before_an_upgrade_keeps_the_storage_and_no_other_gets_it(
    saved, open_store, database_settings, tmp_path
):
    def with_database(name):
        return open_store(TUNERY_DATABASE_URL=f"sqlite:///{tmp_path / name}")

    shutil.copy(saved / "tunery.db", tmp_path / "backup.db")
    with tarfile.open(ARCHIVES[0]) as first, tarfile.open(ARCHIVES[1]) as second:
        others = {archive.extractfile("tunery.db").read() for archive in (first, second)}
    (tmp_path / "other.db").write_bytes(min(others - {(saved / "tunery.db").read_bytes()}))
    with pytest.raises(InputError, match="another database"):
        with_database("empty.db")
    if database_settings:
        copy_to_postgresql(saved, database_settings["TUNERY_DATABASE_URL"])
    own = {"TUNERY_DATABASE_URL": f"sqlite:///{saved / 'tunery.db'}"} | database_settings
    open_store(**own)

    with pytest.raises(InputError, match="another database"):
        with_database("other.db")
    assert collect_garbage(with_database("backup.db"), None).blobs == deleted_models(saved)


def test_a_job_that_was_queued_is_run(saved, open_store):
    store = open_store()
    lease = store.leases.claim_next(["tunery.any"], HOST.hardware)
    run_attempt(store, HOST, lease, threading.Event(), None)
    assert store.jobs.get("vision", lease.job.id).state == "succeeded"


def test_a_records_file_is_imported_whole(saved, open_store, tmp_path):
    api, content = client_of(open_store(TUNERY_HOME=str(tmp_path))), saved / "records.jsonl"
    content = content.read_bytes()
    imported = api.post("/v1/records/import", data={"file": (io.BytesIO(content), "r")}).json
    assert imported["added"] == sum("knobs" in line for line in lines(content)) >= 8
    assert within(lines(api.get("/v1/records/export").data), lines(content)) == lines(content)


def test_a_bundle_runs(saved):
    if "avx2" not in cpu_features():
        pytest.skip("It is for x86-64 with AVX2.")
    folders = [saved / "bundle"]
    for path in saved.glob("bundle/bundle.tar.gz"):  # The first archive has none.
        untar(path, saved / "unpacked")
        folders.append(saved / "unpacked")
    for folder in folders:
        logits = tunery.load(folder).run(dict(np.load(saved / "x.npz")))["logits"]
        np.testing.assert_allclose(logits, np.load(saved / "y.npz")["logits"], atol=1e-5)


def test_todays_tables_have_an_archive(tmp_path):
    untar(ARCHIVES[-1], tmp_path)
    assert revision_of(tmp_path) == HEAD, "Add one, as docs/development.md says."
