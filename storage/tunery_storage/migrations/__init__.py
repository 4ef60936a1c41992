"""Brings a database's tables up to date, whole or not at all. Processes take turns at it."""

import contextlib
from pathlib import Path

from sqlalchemy import Connection, func, inspect, select, text

from tunery.errors import TuneryError, UnavailableError
from tunery_common.file_locks import lock_within
from tunery_storage.database import Database

# A file is named after its revision.
HEAD = max(path.name[1:5] for path in Path(__file__).with_name("versions").glob("v*.py"))

_ADVISORY_LOCK = int.from_bytes(b"tunery")
_LONGEST_WAIT_S = 600  # For a process that may be frozen in its migration.


def migrate(database: Database, revision: str = HEAD) -> None:
    with database.transaction() as connection:
        if _revision_of(connection) == revision:
            return
    from alembic import command, config, util  # Slow to import.

    with contextlib.ExitStack() as stack:
        if database.is_sqlite:  # A change of its journal does not wait for a busy database.
            try:
                lock = stack.enter_context(Path(f"{database.url.database}.lock").open("w"))
                lock_within(lock, _LONGEST_WAIT_S)
            except OSError as error:
                message = f"The database cannot be used: {error.strerror}"
                raise UnavailableError("database_unavailable", message) from error
        connection = stack.enter_context(database.transaction())
        if database.is_sqlite:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            # The driver opens no transaction for DDL, and a crash would leave half of it.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            limit = f"idle_in_transaction_session_timeout = '{_LONGEST_WAIT_S}s'"
            connection.exec_driver_sql(f"SET LOCAL {limit}")
            connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        alembic = config.Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", "tunery_storage:migrations")
        try:
            command.upgrade(alembic, revision)
        except util.CommandError as error:
            message = f"The database is from a later Tunery ({error}). Upgrade this one."
            raise TuneryError("database_too_new", message) from error


def _revision_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))
