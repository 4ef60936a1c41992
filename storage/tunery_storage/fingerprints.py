"""Which upload a set of files turned out to be, so that they need not be sent or read again."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from tunery.documents import CalibrationLookup, NamedDigest
from tunery_common.keys import json_digest
from tunery_storage.database import Database, upsert_into
from tunery_storage.tables import fingerprints

_READING = 3  # Raise it when the same files come to make another upload. They are then read again.

_Files = Sequence[NamedDigest] | CalibrationLookup  # A model's, or those of calibration data.


class Known(NamedTuple):
    upload_id: str
    name: str | None  # Of a model's main file.


class Fingerprints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, project: str, files: _Files, upload_id: str, name: str | None = None) -> None:
        known = {"model": upload_id, "name": name}
        with self._database.transaction() as connection:
            row = upsert_into(connection, fingerprints)
            row = row.values(project=project, fingerprint=_fingerprint(files), **known)
            key = fingerprints.primary_key
            connection.execute(row.on_conflict_do_update(index_elements=key, set_=known))

    def find(self, project: str, files: _Files) -> Known | None:
        query = select(fingerprints.c.model, fingerprints.c.name)
        query = query.filter_by(project=project, fingerprint=_fingerprint(files))
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        return Known(*row) if row else None


def _fingerprint(files: _Files) -> str:
    """Names count: they say which file holds which weights, and what a packed model is called."""
    if isinstance(files, CalibrationLookup):
        return json_digest([_READING, "calibration", files.sha256])
    named = sorted([file.sha256, file.name] for file in files)
    return json_digest([_READING, named])
