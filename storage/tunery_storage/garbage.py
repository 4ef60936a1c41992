"""Removes what is past its retention, and blobs that nothing names. Records and releases stay."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Row, Table, delete, func, select, tuple_

from tunery.digests import FileDigest
from tunery.errors import ConflictError
from tunery_storage import tables
from tunery_storage.database import Now
from tunery_storage.files import names_in
from tunery_storage.jobs import IS_RELEASED, delete_jobs
from tunery_storage.store import Store

_ROWS_AT_ONCE = 1000  # For each transaction. Long ones would hold up the jobs that run meanwhile.

_job, _build, _blob = tables.jobs.c, tables.builds.c, tables.blobs.c


class Collected(BaseModel):
    jobs: int = 0
    uploads: int = 0
    blobs: int = 0
    bytes: int = 0


def collect_garbage(
    store: Store, retention_s: float | None, dry_run: bool = False, grace_s: float = 0
) -> Collected:
    """It is safe beside anything else, and beside itself.

    A blob outlasts its last row by `grace_s`, since a backup in progress may have that row.
    """
    store.ownership.confirm()
    oldest = -1.0 if retention_s is None else time.time() - retention_s
    return _Collection(store, oldest, dry_run, grace_s).run()


class _Collection:
    def __init__(self, store: Store, oldest: float, dry_run: bool, grace_s: float) -> None:
        self._store = store
        self._oldest = oldest
        self._dry_run = dry_run
        self._grace_s = grace_s
        self._named: set[str] = set()
        self._result = Collected()

    def run(self) -> Collected:
        # Versions are read first: a row that the walks below miss has raised one since.
        is_free = (_blob.kept_until < Now()) & (_blob.released_at <= Now() - self._grace_s)
        columns = _blob.size, _blob.version, is_free.label("is_free")
        stored = [row for rows in self._walk(tables.blobs, *columns) for row in rows]
        with self._store.database.transaction() as connection:
            last_build = connection.scalar(select(func.max(_build.id))) or 0
        self._walk_jobs()
        self._walk_uploads()
        for row in stored:
            blob = FileDigest(sha256=row.sha256, size=row.size)
            is_garbage = row.is_free and row.sha256 not in self._named
            if is_garbage and (
                self._dry_run or self._store.files.remove(blob, row.version, self._grace_s)
            ):
                self._result.blobs += 1
                self._result.bytes += blob.size
        if not self._dry_run:
            self._forget_builds(last_build)
            self._store.sweep()
        return self._result

    def _walk_jobs(self) -> None:
        is_expired = (_job.finished_at < self._oldest) & ~IS_RELEASED
        for rows in self._walk(tables.jobs, _job.artifacts, is_expired.label("is_expired")):
            expired = {row.id for row in rows if row.is_expired}
            if expired and not self._dry_run:
                with self._store.database.transaction() as connection:
                    expired = delete_jobs(connection, expired)  # One may have just been released.
            self._result.jobs += len(expired)
            for row in rows:
                if row.id not in expired:
                    self._named |= names_in(row.artifacts)

    def _walk_uploads(self) -> None:
        for uploads in self._store.uploads:
            for rows in self._walk(uploads.table, uploads.table.c.files, uploads.table.c.used_at):
                for row in rows:
                    try:
                        is_gone = row.used_at < self._oldest and uploads.expire(
                            row.project, row.id, self._oldest, self._dry_run
                        )
                    except ConflictError:
                        is_gone = False
                    self._result.uploads += is_gone
                    self._named |= set() if is_gone else names_in(row.files)

    def _forget_builds(self, last: int) -> None:
        """The cache keeps an artifact for as long as some job has it, and each hit is a job."""
        for rows in self._walk(tables.builds, _build.document["files"].label("files")):
            unused = {r.id for r in rows if r.id <= last and not names_in(r.files) <= self._named}
            if unused:
                with self._store.database.transaction() as connection:
                    connection.execute(delete(tables.builds).where(_build.id.in_(unused)))

    def _walk(self, table: Table, *columns: ColumnElement[Any]) -> Iterator[list[Row[Any]]]:
        key = list(table.primary_key)
        query = first = select(*key, *columns).order_by(*key).limit(_ROWS_AT_ONCE)
        while True:
            with self._store.database.transaction() as connection:
                rows = list(connection.execute(query))
            if not rows:
                return
            yield rows
            query = first.where(tuple_(*key) > tuple(rows[-1][: len(key)]))
