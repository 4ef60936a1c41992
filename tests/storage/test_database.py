import contextlib
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, text

from tests.tuning import SMALL
from tunery.digests import FileDigest
from tunery.errors import TuneryError, UnavailableError
from tunery_common.records import workload_digest
from tunery_storage import tables
from tunery_storage.database import Database
from tunery_storage.garbage import collect_garbage
from tunery_storage.migrations import HEAD, migrate
from tunery_storage.store import Store

REPLICA = """
import sys, alembic.command
from tunery_storage.database import Database
from tunery_storage.migrations import migrate
database = Database(sys.argv[1])
print(flush=True)
sys.stdin.read()
migrate(database)
"""


def test_the_migrations_build_the_tables_that_the_code_uses(store):
    with store.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_database_from_a_later_release_is_left_alone(store):
    with store.database.transaction() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(TuneryError, match="later Tunery"):
        Store(store.settings)


@pytest.fixture
def empty(database_settings, tmp_path):
    """A database with no tables yet, and its URL."""
    url = database_settings.get("TUNERY_DATABASE_URL", f"sqlite:///{tmp_path / 'old.db'}")
    with contextlib.closing(Database(url)) as database:
        yield database, url


def test_replicas_that_start_together_migrate_once(empty, tmp_path):
    database, url = empty
    replicas = [
        subprocess.Popen(
            [sys.executable, "-c", REPLICA, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for _ in range(3)
    ]
    for replica in replicas:
        replica.stdout.readline()
    for replica in replicas:
        replica.stdin.close()
    assert [replica.wait() for replica in replicas] == [0, 0, 0]
    with database.transaction() as connection:
        assert connection.scalars(text("SELECT * FROM alembic_version")).all() == [HEAD]


def test_a_migration_that_fails_leaves_the_database_as_it_was(empty):
    database, _ = empty
    migrate(database, "0003")
    with database.transaction() as connection:
        connection.execute(text("CREATE TABLE blobs (in_the_way INTEGER)"))
    with pytest.raises(Exception, match="already exists"):
        migrate(database)
    with database.transaction() as connection:
        connection.execute(text("DROP TABLE blobs"))
    migrate(database)


def test_records_of_the_first_schema_are_still_applied(empty, open_store):
    now = SMALL.record(SMALL.candidates[3], status="ok", seconds=1.0, tuner="xgb")
    then = now.model_dump(mode="json", exclude={"template_version"}) | {"key": "old"}
    then["versions"] |= {"dense": str(now.template_version)}
    old, url = empty
    migrate(old, "0001")
    with old.transaction() as connection:
        name = now.config_id.replace(now.template_id, "dense")
        row = {"project": "p", "key": "old", "config": name, "seconds": 1.0, "created_at": 1.0}
        connection.execute(insert(tables.records).values(**row, document=then))

    migrated = open_store(TUNERY_DATABASE_URL=url)

    assert migrated.record_admin.merge("p", [now]).unchanged == 1
    assert migrated.records.related("p", now.target, [now.template_id], 9) == [now]
    assert migrated.records.similar("p", [workload_digest(now.workload)]) == [now]


def test_files_from_before_the_ledger_are_served_kept_and_collected(empty, open_store, tmp_path):
    (source := tmp_path / "source").write_bytes(b"weights")
    blob, (old, url) = FileDigest.of(source), empty
    migrate(old, "0003")
    with old.transaction() as connection:
        row = {"project": "p", "id": "f", "document": {}, "created_at": 1.0}
        connection.execute(insert(tables.pins), row | {"files": {"f": blob.model_dump()}})

    migrated = open_store(TUNERY_DATABASE_URL=url)
    migrated.blobs.put(source, blob)

    assert collect_garbage(migrated, 3600).blobs == 0 and migrated.files.are_sound([blob])
    assert collect_garbage(migrated, 0).blobs == 1


def test_a_job_from_before_calibration_data_has_no_accuracy(empty, open_store):
    old, url = empty
    migrate(old, "0006")
    documents = {"request": {"model": "m"}, "inputs": [], "tuning": {}, "verification": {}}
    row = {"id": "j", "project": "p", "queue": "q", "state": "succeeded", "stage": "done"}
    row |= {"cache": "miss", "attempts": 1, "created_at": 1.0}
    with old.transaction() as connection:
        connection.execute(insert(tables.jobs), row | documents)

    migrated = open_store(TUNERY_DATABASE_URL=url)

    job = migrated.jobs.get("p", "j").public()
    assert (job.state, job.accuracy, job.search, job.max_error) == ("succeeded", None, None, None)
    assert migrated.calibrations.find("p", "c") is None


def test_a_database_that_is_away_is_named_without_its_password(closed_port):
    database = Database(f"postgres://tunery:swordfish@127.0.0.1:{closed_port}/tunery")
    with pytest.raises(UnavailableError, match="refused") as caught:
        database.check()
    assert "swordfish" not in caught.value.message
