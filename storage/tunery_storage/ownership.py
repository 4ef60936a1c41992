"""Binds a blob store to one database, since two would collect each other's files.

A file in the store names its database by an id. That id lies in the database, so a restored copy
has it too, wherever it is.
"""

import json
import uuid

from pydantic import BaseModel
from sqlalchemy import Connection, exists, func, select, update

from tunery.errors import InputError
from tunery_storage import tables
from tunery_storage.blobs import BlobStore
from tunery_storage.blobs.protocol import OWNER_FILE
from tunery_storage.database import Database, insert_if_absent

_UPLOADS = (tables.models, tables.samples, tables.pins, tables.calibrations)
_DATED = (tables.tokens, tables.jobs, *_UPLOADS, tables.records)


class _Owner(BaseModel):
    database: str
    # When each table's oldest row was made. They identify a backup that is older than the id.
    oldest_rows: dict[str, float] = {}


class Ownership:
    def __init__(self, database: Database, blobs: BlobStore, storage_url: str) -> None:
        self._database = database
        self._blobs = blobs
        self._url = storage_url
        self._is_confirmed = False

    def require(self) -> None:
        if not self._is_confirmed:
            self.confirm()

    def confirm(self) -> None:
        """Take a store that is free, and refuse one that is another database's."""
        self._is_confirmed = False
        own = self._own_id()
        if (text := self._blobs.read_owner()) is None:
            if not self._is_empty_or_ours():
                raise self._refusal(own)
            self._blobs.write_owner(self._description(own).model_dump_json().encode())
            text = self._blobs.read_owner()  # Another database may have been first.
        try:
            owner = _Owner.model_validate(json.loads(text or b""))
        except (ValueError, RecursionError) as error:
            fault = (
                f"has no id in UTF-8 JSON in its {OWNER_FILE}. "
                "Perhaps it belongs to another database"
            )
            raise self._refusal(own, fault) from error
        if owner.database != own:
            with self._database.transaction() as connection:
                if not _is_copy_of(owner, connection):
                    raise self._refusal(own)
                connection.execute(update(tables.identity).values(id=owner.database))
        self._is_confirmed = True

    def _own_id(self) -> str:
        query = select(tables.identity.c.id)
        with self._database.transaction() as connection:
            if connection.scalar(query) is None:
                insert_if_absent(connection, tables.identity, row=1, id=uuid.uuid4().hex)
            return str(connection.scalar(query))

    def _is_empty_or_ours(self) -> bool:
        """One in the ledger is enough: after a restore, later blobs are in no ledger."""
        is_empty = True
        for sha256 in self._blobs.names():
            is_empty = False
            with self._database.transaction() as connection:
                if connection.scalar(select(exists().where(tables.blobs.c.sha256 == sha256))):
                    return True
        return is_empty

    def _description(self, own: str) -> _Owner:
        with self._database.transaction() as connection:
            times = {t.name: connection.scalar(select(func.min(t.c.created_at))) for t in _DATED}
        return _Owner(database=own, oldest_rows={n: time for n, time in times.items() if time})

    def _refusal(self, own: str, fault: str = "belongs to another database") -> InputError:
        return InputError(
            "storage_taken",
            f"The storage {self._url} {fault}, and two would delete each other's files. "
            "Check TUNERY_DATABASE_URL, or give this database a TUNERY_STORAGE_URL of its own. "
            "Only if the other will never use this storage again, write "
            f'{{"database": "{own}"}} into {OWNER_FILE} there.',
        )


def _is_copy_of(owner: _Owner, connection: Connection) -> bool:
    return any(
        connection.scalar(select(exists().where(table.c.created_at == time)))
        for table in _DATED
        if (time := owner.oldest_rows.get(table.name))
    )
