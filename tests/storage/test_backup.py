"""The manual's backup and restore, as they are written."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from benchmarks.servers import PROGRAMS
from tests.documents import example
from tests.repository import CHECKOUT
from tests.stored import add_model, succeeded_job
from tunery.documents import PageRequest
from tunery_storage.garbage import collect_garbage

KILLED_SERVICE = """
import os
from tests.stored import add_model
from tunery_common.settings import Settings
from tunery_storage.store import Store
store = Store(Settings.from_environment())
store.models.delete("p", "before")
for n in range(20):
    add_model(store, name=f"after{n}", content=b"%d" % n)
os._exit(0)
"""

BACKUP = example("operating.md#the-embedded-home").splitlines()
RESTORE = example("operating.md#the-embedded-home", 2).splitlines()
DUMP = example("operating.md#postgresql-and-s3").splitlines()[0]
RESTORE_DUMP = example("operating.md#postgresql-and-s3", 2).splitlines()[0]


@pytest.fixture
def shell(tmp_path):
    def run(*lines):
        environment = os.environ | {"PATH": f"{os.environ['PATH']}:{PROGRAMS}"}
        subprocess.run(["bash", "-ec", "\n".join(lines)], cwd=tmp_path, env=environment, check=True)

    return run


def models(store):
    return [model.id for model in store.models.page("p", PageRequest())[0]]


def kill_the_service(store):
    store.database.close()
    subprocess.run([sys.executable, "-c", KILLED_SERVICE], cwd=CHECKOUT, check=True)
    assert (store.settings.home / "tunery.db-wal").stat().st_size


@pytest.mark.parametrize("retention_s", [None, 0], ids=["deleted", "expired"])
def test_a_backup_is_whole_though_the_service_collects_in_the_middle(
    open_store, shell, retention_s
):
    store = open_store()
    weights = add_model(store, content=b"weights")
    job, build = succeeded_job(store, b"code")
    *save_database, save_blobs = BACKUP

    shell(*save_database)
    if retention_s is None:
        store.jobs.delete("p", job)
        store.models.delete("p", "m")
    for _ in range(2):
        collect_garbage(store, retention_s, grace_s=store.settings.gc_grace_s)
    shell(save_blobs)
    assert collect_garbage(store, None).blobs == 2
    store.database.close()
    shutil.rmtree(store.settings.home)
    shell(*RESTORE)

    restored = open_store()
    assert restored.jobs.get("p", job).artifacts == build.files and models(restored) == ["m"]
    assert restored.files.are_sound([weights, *build.files.values()])


@pytest.mark.parametrize("removes_log", [True, False], ids=["as written", "only copied"])
def test_a_restore_beside_a_left_over_log(open_store, shell, removes_log):
    store = open_store()
    weights = add_model(store, name="before", content=b"weights")
    shell(*BACKUP)

    for _ in range(2):  # A database that was restored can be restored again.
        kill_the_service(store)
        shell(*(line for line in RESTORE if removes_log or "-wal" not in line))
        store = open_store()
        assert models(store) == ["before"] and store.files.are_sound([weights])
    with contextlib.closing(sqlite3.connect(store.settings.home / "tunery.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_databases_own_log_is_applied_also_in_a_copy_of_the_home(open_store, shell, tmp_path):
    add_model(store := open_store(), name="before")
    kill_the_service(store)
    shell("cp -a home copy")
    assert len(models(open_store())) == 20
    assert len(models(open_store(TUNERY_HOME=str(tmp_path / "copy")))) == 20


def test_a_restored_postgresql_keeps_its_prefix(open_store, postgres, s3_settings, shell):
    store = open_store(**postgres.new_settings(), **s3_settings)
    weights = add_model(store, content=b"weights")
    shell(f"PATH={PROGRAMS}", DUMP)
    store.models.delete("p", "m")
    collect_garbage(store, None, grace_s=store.settings.gc_grace_s)
    other = postgres.new_settings()
    url = other["TUNERY_DATABASE_URL"]
    shell(f"PATH={PROGRAMS} TUNERY_DATABASE_URL={url}", RESTORE_DUMP)

    restored = open_store(**other)
    assert models(restored) == ["m"] and restored.files.are_sound([weights])
