"""Uploaded models, samples and pins: a description, and the blobs that hold the files."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import Table, select

from tunery.digests import FileDigest, json_digest
from tunery.errors import NotFoundError
from tunery.types import Model, Pin, Samples
from tunery_storage.database import Database, insert_if_absent

Document = TypeVar("Document", Model, Samples, Pin)

SAMPLE_INPUTS = "inputs"
SAMPLE_OUTPUTS = "outputs"
PIN_FILE = "records.jsonl"


def content_id(files: Mapping[str, FileDigest]) -> str:
    return json_digest({name: blob.sha256 for name, blob in files.items()})


@dataclass(frozen=True)
class Stored(Generic[Document]):
    document: Document
    files: dict[str, FileDigest]


class Uploads(Generic[Document]):
    def __init__(self, database: Database, table: Table, kind: type[Document]) -> None:
        self._database = database
        self._table = table
        self._kind: type[Document] = kind

    def add(self, project: str, document: Document, files: Mapping[str, FileDigest]) -> None:
        with self._database.transaction() as connection:
            insert_if_absent(
                connection,
                self._table,
                project=project,
                id=document.id,
                document=document.model_dump(),
                files={name: blob.model_dump() for name, blob in files.items()},
                created_at=time.time(),
            )

    def find(self, project: str, upload_id: str) -> Stored[Document] | None:
        query = select(self._table).filter_by(project=project, id=upload_id)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        if row is None:
            return None
        files = {name: FileDigest.model_validate(blob) for name, blob in row.files.items()}
        return Stored(self._kind.model_validate(row.document), files)

    def get(self, project: str, upload_id: str) -> Stored[Document]:
        if stored := self.find(project, upload_id):
            return stored
        raise NotFoundError(
            f"{self._kind.__name__.lower()}_not_found",
            f"No upload has the id {upload_id!r}. Use the id from POST /v1/{self._table.name}.",
        )
