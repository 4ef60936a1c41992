"""Connections and transactions, on SQLite or PostgreSQL."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic_core
from sqlalchemy import URL, Connection, Double, Table, create_engine, event, exc, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from tunery.errors import InputError, UnavailableError
from tunery_common.redaction import redacted
from tunery_storage.sqlite_files import note_use, prepare_files

_SQLITE_BUSY_TIMEOUT_MS = 30_000
_MOST_CONNECTIONS, _FEWEST_CONNECTIONS = 20, 5
# A URL's own parameters go before these. Without them, a host that vanishes blocks for hours.
_POSTGRESQL_DEFAULTS = {
    "application_name": "tunery",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}
# Then a frozen process loses its locks. For each transaction, since a pooler shares out sessions.
_IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '20s'"
_PAST_A_LIMIT = "54"  # PostgreSQL's class of errors.


class Now(FunctionElement[float]):
    """Seconds since the epoch by the database's clock, the only one that all machines share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM statement_timestamp()) AS double precision)"


class Database:
    def __init__(self, url: str, processes: int = 1) -> None:
        """That many `processes` share the connections that one would have."""
        connections = max(_MOST_CONNECTIONS // processes, _FEWEST_CONNECTIONS)
        try:
            self.url = _with_driver(make_url(url))
            self.is_sqlite = self.url.get_backend_name() == "sqlite"
            self._engine = create_engine(
                self.url,
                pool_pre_ping=True,
                pool_size=connections,
                max_overflow=0,
                pool_use_lifo=True,
                hide_parameters=True,
                json_serializer=_as_json,
                # Behind a pooler, the next transaction may have another session.
                connect_args={} if self.is_sqlite else {"prepare_threshold": None},
            )
        except (exc.ArgumentError, ValueError) as error:
            raise InputError("invalid_setting", "TUNERY_DATABASE_URL is no valid URL.") from error
        if self.is_sqlite:
            prepare_files(self._file)
            event.listen(self._engine, "connect", _configure_sqlite)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                if not self.is_sqlite:
                    connection.exec_driver_sql(_IDLE_LIMIT)
                yield connection
        except exc.TimeoutError as error:
            raise _unavailable("all connections are busy") from error
        except (exc.IntegrityError, exc.ProgrammingError):
            raise
        except exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            state = getattr(error.orig, "sqlstate", None) or ""
            if isinstance(error, exc.DataError) or state.startswith(_PAST_A_LIMIT):
                message = f"The request holds what cannot be stored: {cause}."
                raise InputError("invalid_request", message) from error
            raise _unavailable(cause) from error

    def note_use(self) -> None:
        """Once its tables are there."""
        if self.is_sqlite:
            with self.transaction() as connection:
                note_use(self._file, connection)

    def check(self) -> None:
        with self.transaction() as connection:
            connection.execute(select(1))

    def close(self) -> None:
        self._engine.dispose()

    @property
    def _file(self) -> Path:
        return Path(self.url.database or "").resolve()  # SQLite follows links too.


def upsert_into(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)


def insert_if_absent(connection: Connection, table: Table, **values: Any) -> bool:
    """Returns whether it was absent."""
    statement = upsert_into(connection, table).on_conflict_do_nothing()
    return connection.execute(statement.returning(*table.primary_key), values).first() is not None


def _with_driver(url: URL) -> URL:
    if url.get_backend_name() == "sqlite":
        return url
    return url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_DEFAULTS, **url.query})


def _as_json(value: Any) -> str:
    # A failed verification's error can be infinite, and PostgreSQL takes only real JSON.
    return pydantic_core.to_json(value, inf_nan_mode="strings").decode()


def _unavailable(cause: str) -> UnavailableError:
    message = redacted(f"The database cannot be used: {cause}")
    return UnavailableError("database_unavailable", message)


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute(f"PRAGMA busy_timeout={_SQLITE_BUSY_TIMEOUT_MS}")
