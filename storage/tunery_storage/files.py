"""Stored files: the blob store, with a ledger in the database of what it should hold.

The ledger has each blob's stamp from when its content was known, so a change shows without reading
it. It also lets garbage be collected beside running jobs: whoever names a blob in a row must `hold`
it in the same transaction, which raises its version, and only an unraised version can be removed.
Whoever deletes such a row must `release` its blobs, which starts the time that a backup has to copy
them.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Update, delete, select, update

from tunery.digests import FileDigest
from tunery.errors import DamagedError
from tunery_storage import tables
from tunery_storage.blobs import BlobStore
from tunery_storage.database import Database, Now, upsert_into
from tunery_storage.ownership import Ownership

_UNNAMED_KEPT_S = 20 * 3600  # From being written to being named in a row.
_DAMAGED = "damaged "  # Before a stamp.

_blob = tables.blobs.c


class Files:
    def __init__(self, database: Database, blobs: BlobStore, ownership: Ownership) -> None:
        self._database = database
        self._blobs = blobs
        self._ownership = ownership

    def put(self, source: Path) -> FileDigest:
        """It always writes: that repairs a damaged copy, and hides that another project had one."""
        self._ownership.require()
        blob = FileDigest.of(source)
        with self._database.transaction() as connection:
            kept = {"kept_until": Now() + _UNNAMED_KEPT_S}
            entry = upsert_into(connection, tables.blobs)
            # At random, or a slow collection could take the row for an earlier one of this blob.
            entry = entry.values(**blob.model_dump(), version=secrets.randbits(62), **kept)
            raised = kept | {"version": _blob.version + 1}
            connection.execute(entry.on_conflict_do_update(index_elements=["sha256"], set_=raised))
        self._blobs.put(source, blob)
        try:
            self._note(blob, self._blobs.stamp(blob))
        except FileNotFoundError as error:
            raise _damaged(blob) from error
        return blob

    def get(self, blob: FileDigest, destination: Path) -> None:
        try:
            self._blobs.get(blob, destination)
        except FileNotFoundError as error:
            raise _damaged(blob) from error
        if FileDigest.of(destination) != blob:
            destination.unlink()
            self.suspect(blob.sha256)
            raise _damaged(blob)

    def are_sound(self, blobs: Collection[FileDigest]) -> bool:
        """Whether all are stored unchanged. One is read only if its stamp is new."""
        query = select(_blob.sha256, _blob.stamp).where(_blob.sha256.in_(_names(blobs)))
        with self._database.transaction() as connection:
            known = {row.sha256: row.stamp for row in connection.execute(query)}
        try:
            return all(b.sha256 in known and self._is_sound(b, known[b.sha256]) for b in blobs)
        except FileNotFoundError:
            return False

    def suspect(self, sha256: str) -> None:
        """Have it read before it is next trusted. A failing disk changes no stamp."""
        with self._database.transaction() as connection:
            connection.execute(update(tables.blobs).filter_by(sha256=sha256).values(stamp=None))

    def remove(self, blob: FileDigest, version: int, grace_s: float) -> bool:
        """Unless it was written or held since `version` was read, or released within `grace_s`."""
        entry = delete(tables.blobs).filter_by(sha256=blob.sha256, version=version)
        entry = entry.where(_blob.released_at <= Now() - grace_s)
        with self._database.transaction() as connection:
            is_unused = connection.execute(entry).rowcount > 0
            if is_unused:  # Under the row's lock, so that a new `put` comes after it.
                self._blobs.delete(blob)
        return is_unused

    def _is_sound(self, blob: FileDigest, known: str | None) -> bool:
        stamp = self._blobs.stamp(blob)
        if known not in (stamp, _DAMAGED + stamp):
            known = stamp if self._blobs.digest(blob) == blob.sha256 else _DAMAGED + stamp
            self._note(blob, known)
        return known == stamp

    def _note(self, blob: FileDigest, stamp: str) -> None:
        entry = update(tables.blobs).filter_by(sha256=blob.sha256)
        with self._database.transaction() as connection:
            connection.execute(entry.values(stamp=stamp))
            # Under the row's lock. It raises if the blob went, and the row is a later `put`'s.
            self._blobs.stamp(blob)


class BlobRemoved(DamagedError):
    """A blob went between being stored or checked, and being named."""


def hold(connection: Connection, blobs: Iterable[FileDigest]) -> None:
    names = _names(blobs)
    change = _change_of(names).where(_blob.stamp.is_not(None))
    held = connection.execute(change.values(version=_blob.version + 1, kept_until=0)).rowcount
    if held < len(names):
        raise BlobRemoved(
            "blob_damaged", "A stored file has just been removed. Send the request again."
        )


def release(connection: Connection, deleted: Iterable[Mapping[str, Any] | None]) -> None:
    """Takes the column of files of each deleted row."""
    if names := {name for files in deleted for name in names_in(files)}:
        connection.execute(_change_of(names).values(released_at=Now()))


def names_in(files: Mapping[str, Any] | None) -> set[str]:
    return {blob["sha256"] for blob in (files or {}).values()}


def _change_of(names: set[str]) -> Update:
    entries = select(_blob.sha256).where(_blob.sha256.in_(names))
    locked = entries.order_by(_blob.sha256).with_for_update()  # In one order, against deadlocks.
    return update(tables.blobs).where(_blob.sha256.in_(locked.correlate(None)))


def _names(blobs: Iterable[FileDigest]) -> set[str]:
    return {blob.sha256 for blob in blobs}


def _damaged(blob: FileDigest) -> DamagedError:
    return DamagedError(
        "blob_damaged",
        f"Stored file {blob.sha256[:12]} is missing or damaged. Upload the job's files again.",
    )
