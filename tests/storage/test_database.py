import contextlib
import dataclasses

import pytest
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, text

from tests.tuning import SMALL
from tunery.errors import TuneryError
from tunery_storage import tables
from tunery_storage.database import Database
from tunery_storage.store import Store


def test_the_migrations_build_the_tables_that_the_code_uses(store):
    with store.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_database_from_a_later_release_is_left_alone(store):
    with store.database.transaction() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(TuneryError, match="later Tunery"):
        Store(store.settings)


def test_records_of_the_first_schema_are_still_applied(store, tmp_path):
    now = SMALL.record(SMALL.candidates[3], status="ok", seconds=1.0, tuner="xgb")
    then = now.model_dump(mode="json", exclude={"template_version"}) | {"key": "old"}
    then["versions"] |= {"dense": str(now.template_version)}
    url = f"sqlite:///{tmp_path / 'old.db'}"
    with contextlib.closing(Database(url)) as old, old.transaction() as connection:
        alembic = config.Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", "tunery_storage:migrations")
        command.upgrade(alembic, "0001")
        name = now.config_id.replace(now.template_id, "dense")
        row = {"project": "p", "key": "old", "config": name, "seconds": 1.0, "created_at": 1.0}
        connection.execute(insert(tables.records).values(**row, document=then))

    migrated = Store(dataclasses.replace(store.settings, database_url=url))

    assert migrated.record_keeping.merge("p", [now]).unchanged == 1
    assert migrated.records.related("p", now.target, [now.template_id], 9) == [now]
    migrated.database.close()
