"""The files of a SQLite database: private, and safe to replace by a backup.

A killed process leaves a write-ahead log, which SQLite would apply to whatever file has the
database's name. So a database in use is given a very high schema version, and an empty file beside
it says so. `.backup` gives its copy a low one, by which a restored file is known.
"""

import contextlib
import logging
import os
import sqlite3
from pathlib import Path

from sqlalchemy import Connection

from tunery.errors import UnavailableError
from tunery_common.file_locks import lock_within
from tunery_storage.privacy import restrict

logger = logging.getLogger(__name__)

_IN_USE = 2**30
_LOCK_WAIT_S = 30


def prepare_files(path: Path) -> None:
    """Before the first connection. If the path cannot be used, that connection will say so."""
    with contextlib.suppress(OSError):
        _set_aside_foreign_log(path)
    with contextlib.suppress(OSError):
        path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode.
    for suffix in ("", "-wal", "-shm"):
        restrict(Path(f"{path}{suffix}"))


def note_use(path: Path, connection: Connection) -> None:
    if _flag(path).exists():
        return
    if connection.exec_driver_sql("PRAGMA schema_version").scalar_one() < _IN_USE:
        connection.exec_driver_sql(f"PRAGMA schema_version = {_IN_USE}")
    connection.exec_driver_sql("PRAGMA wal_checkpoint").all()
    if (_version_without_log(path) or 0) >= _IN_USE:  # Else a reader was in the way, this time.
        with contextlib.suppress(OSError):
            _flag(path).touch(0o600)


def _set_aside_foreign_log(path: Path) -> None:
    with _flag(path).open() as flag:
        try:
            lock_within(flag, _LOCK_WAIT_S)
        except TimeoutError as error:
            message = f"The database cannot be used: {error.strerror}."
            raise UnavailableError("database_unavailable", message) from error
        if not os.fstat(flag.fileno()).st_nlink:  # Another process has just seen to it.
            return
        version = _version_without_log(path) if path.exists() else 0
        if version is None or version >= _IN_USE:
            return
        log = Path(f"{path}-wal")
        with contextlib.suppress(FileNotFoundError):
            # A later log is the restored file's own, from a program that knows nothing of this.
            if log.stat().st_mtime_ns <= path.stat().st_ctime_ns:
                log.replace(f"{log}.replaced")
                logger.warning("%s was restored, so its earlier log is not applied", path)
        _flag(path).unlink()


def _version_without_log(path: Path) -> int | None:
    """Through SQLite: closing a descriptor of our own would drop this process's locks on it."""
    try:
        uri = f"{path.as_uri()}?immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            return int(connection.execute("PRAGMA schema_version").fetchone()[0])
    except sqlite3.Error:  # As in the middle of another process's checkpoint.
        return None


def _flag(path: Path) -> Path:
    return Path(f"{path}.in-use")
