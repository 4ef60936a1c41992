import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tunery.errors import TuneryError
from tunery_storage import tables
from tunery_storage.store import Store


def test_the_migrations_build_the_tables_that_the_code_uses(store):
    with store.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_database_from_a_later_release_is_left_alone(store):
    with store.database.transaction() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(TuneryError, match="later Tunery"):
        Store(store.settings)
