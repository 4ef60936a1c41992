"""Which upload a set of files turned out to be, so that they need not be sent or read again."""

from collections.abc import Sequence

from sqlalchemy import select

from tunery.documents import CalibrationLookup, NamedDigest
from tunery_common.keys import json_digest
from tunery_storage.database import Database, upsert_into
from tunery_storage.tables import fingerprints

_READING = 2  # Raise it when the same files come to make another upload. They are then read again.

_Files = Sequence[NamedDigest] | CalibrationLookup  # A model's, or those of calibration data.


class Fingerprints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, project: str, files: _Files, upload_id: str) -> None:
        with self._database.transaction() as connection:
            row = upsert_into(connection, fingerprints)
            row = row.values(project=project, fingerprint=_fingerprint(files), model=upload_id)
            key = fingerprints.primary_key
            connection.execute(
                row.on_conflict_do_update(index_elements=key, set_={"model": upload_id})
            )

    def upload_id(self, project: str, files: _Files) -> str | None:
        query = select(fingerprints.c.model)
        query = query.filter_by(project=project, fingerprint=_fingerprint(files))
        with self._database.transaction() as connection:
            return connection.scalar(query)


def _fingerprint(files: _Files) -> str:
    """Among several files, names count: they say which holds which of a model's weights."""
    if isinstance(files, CalibrationLookup):
        return json_digest([_READING, "calibration", files.sha256])
    named = sorted([file.sha256, file.name if files[1:] else ""] for file in files)
    return json_digest([_READING, named])
