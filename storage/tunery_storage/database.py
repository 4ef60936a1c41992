"""Connections, transactions and migrations."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table, create_engine, event, exc, select
from sqlalchemy.dialects import postgresql, sqlite

from tunery.errors import InputError, TuneryError, UnavailableError, last_line

_SQLITE_BUSY_TIMEOUT_MS = 30_000


class Database:
    def __init__(self, url: str) -> None:
        try:
            self._engine = create_engine(url, pool_pre_ping=True)
        except (exc.ArgumentError, ImportError) as error:
            message = f"TUNERY_DATABASE_URL cannot be used: {error}"
            raise InputError("invalid_setting", message) from error
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        if self._is_sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except exc.OperationalError as error:
            message = f"The database cannot be used: {last_line(error.orig or error)}"
            raise UnavailableError("database_unavailable", message) from error

    def migrate(self, lock_file: Path) -> None:
        """Bring the tables up to date. Processes that share `lock_file` take turns."""
        from alembic import command, config, util

        alembic = config.Config()
        alembic.set_main_option("script_location", "tunery_storage:migrations")
        with lock_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self.transaction() as connection:
                if self._is_sqlite:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                    # The driver opens no transaction for DDL, and a crash would leave half of it.
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                alembic.attributes["connection"] = connection
                try:
                    command.upgrade(alembic, "head")
                except util.CommandError as error:
                    message = f"The database is from a later Tunery ({error}). Upgrade this one."
                    raise TuneryError("database_too_new", message) from error

    def check(self) -> None:
        with self.transaction() as connection:
            connection.execute(select(1))

    def close(self) -> None:
        self._engine.dispose()


def insert_if_absent(connection: Connection, table: Table, **values: Any) -> bool:
    """Returns whether it was absent."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    statement = insert(table).on_conflict_do_nothing().returning(*table.primary_key)
    return connection.execute(statement, values).first() is not None


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute(f"PRAGMA busy_timeout={_SQLITE_BUSY_TIMEOUT_MS}")
