"""Uploads of each kind: a description, and the blobs that hold the files."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import Connection, Table, delete, select, update

from tunery.constants import UNFINISHED
from tunery.digests import FileDigest
from tunery.documents import Calibration, JobRequest, Model, NamedDigest, PageRequest, Pin, Samples
from tunery.errors import ConflictError, NotFoundError
from tunery_common.keys import json_digest
from tunery_storage.database import Database, upsert_into
from tunery_storage.files import hold, release
from tunery_storage.paging import read_page
from tunery_storage.tables import calibrations, fingerprints, jobs, model_names, models

Document = TypeVar("Document", Model, Samples, Pin, Calibration)

SAMPLE_INPUTS = "inputs"
SAMPLE_OUTPUTS = "outputs"
PIN_FILE = "records.jsonl"


def content_id(files: Mapping[str, FileDigest | NamedDigest]) -> str:
    return json_digest({name: blob.sha256 for name, blob in files.items()})


@dataclass(frozen=True)
class Stored(Generic[Document]):
    document: Document
    files: dict[str, FileDigest]


class Uploads(Generic[Document]):
    def __init__(self, database: Database, table: Table, kind: type[Document]) -> None:
        self.table = table
        self._database = database
        self._kind: type[Document] = kind
        self._field = kind.__name__.lower()  # That of a request.

    def add(
        self,
        project: str,
        document: Document,
        files: Mapping[str, FileDigest],
        replacing: bool = False,
    ) -> Document:
        """Returns the stored document, which is that of the first upload unless it is `replacing`.

        That is for a kind whose id leaves out some of what its files hold, such as names.
        """
        now, place = time.time(), {"project": project, "id": document.id}
        blobs = {name: blob.model_dump() for name, blob in files.items()}
        content = {"document": document.model_dump(), "files": blobs}
        with self._database.transaction() as connection:
            row = upsert_into(connection, self.table)
            row = row.values(**place, **content, created_at=now, used_at=now)
            key = self.table.primary_key
            row = row.on_conflict_do_update(index_elements=key, set_={"used_at": now})
            stored = connection.execute(row.returning(self.table)).one()
            hold(connection, files.values())
            if replacing and stored.files != blobs:
                connection.execute(update(self.table).filter_by(**place).values(content))
                release(connection, [stored.files])
                return document
        return self._kind.model_validate(stored.document)

    def find(self, project: str, upload_id: str) -> Stored[Document] | None:
        query = select(self.table).filter_by(project=project, id=upload_id)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        if row is None:
            return None
        files = {name: FileDigest.model_validate(blob) for name, blob in row.files.items()}
        return Stored(self._kind.model_validate(row.document), files)

    def get(self, project: str, upload_id: str) -> Stored[Document]:
        if stored := self.find(project, upload_id):
            return stored
        raise self._not_found(upload_id)

    def page(self, project: str, request: PageRequest) -> tuple[list[Document], str | None]:
        rows, following = read_page(self._database, self.table, request, project=project)
        return [self._kind.model_validate(row.document) for row in rows], following

    def use(self, connection: Connection, project: str, request: JobRequest) -> None:
        """In the transaction that creates a job, so that no deletion slips in before it."""
        if upload_id := getattr(request, self._field):
            row = update(self.table).filter_by(project=project, id=upload_id)
            if connection.execute(row.values(used_at=time.time())).rowcount == 0:
                raise self._not_found(upload_id)

    def delete(self, project: str, upload_id: str) -> None:
        if not self.expire(project, upload_id, math.inf):
            raise self._not_found(upload_id)

    def expire(self, project: str, upload_id: str, oldest: float, dry_run: bool = False) -> bool:
        """Delete it if it was last used before `oldest`. An unfinished job that needs it raises."""
        row = delete(self.table).filter_by(project=project, id=upload_id)
        row = row.where(self.table.c.used_at < oldest)
        unfinished = select(jobs.c.id, jobs.c.request).where(
            jobs.c.project == project, jobs.c.state.in_(UNFINISHED)
        )
        with self._database.transaction() as connection:
            deleted = connection.scalars(row.returning(self.table.c.files)).all()
            for job in connection.execute(unfinished).all():
                if job.request.get(self._field) == upload_id:
                    message = f"Job {job.id} needs it. Wait for that job, or cancel it."
                    raise ConflictError("in_use", message)
            release(connection, deleted)
            if deleted and self.table in (models, calibrations):
                for table in (fingerprints, model_names):
                    connection.execute(delete(table).filter_by(project=project, model=upload_id))
            if dry_run:
                connection.rollback()
        return bool(deleted)

    def _not_found(self, upload_id: str) -> NotFoundError:
        return NotFoundError(
            f"{self._field}_not_found",
            f"No upload has the id {upload_id!r}. Use the id from POST /v1/{self.table.name}.",
        )
