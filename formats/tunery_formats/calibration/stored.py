"""The two files that calibration data is kept in, however many sets it has."""

import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel

from tunery.documents import FixedTensor
from tunery_common.keys import json_digest

SETS_FILE = "sets.zip"  # A plain .npz for each distinct set.
INDEX_FILE = "index.jsonl"  # An entry for each, so that a job's check need not fetch the arrays.


class Entry(BaseModel):
    name: str  # The user's, made unique.
    digest: str  # Of the arrays, with their names, types and shapes.
    arrays: list[FixedTensor]

    @property
    def member(self) -> str:
        return f"{self.digest}.npz"


def calibration_id(digests: Iterable[str]) -> str:
    """Takes those of the distinct sets, after which `unpack_sets` names their files."""
    return json_digest(sorted(digests))


def read_index(path: Path) -> Iterator[Entry]:
    with path.open("rb") as lines:
        yield from map(Entry.model_validate_json, lines)


def unpack_sets(folder: Path) -> dict[str, Path]:
    """Replace the folder's SETS_FILE by its files. They are returned by the user's names.

    Their order follows from their content, as the id does, so the same id gives the same search.
    """
    members = sorted((entry.member, entry.name) for entry in read_index(folder / INDEX_FILE))
    with zipfile.ZipFile(folder / SETS_FILE) as archive:
        for member, _ in members:
            with archive.open(member) as source, (folder / Path(member).name).open("wb") as target:
                shutil.copyfileobj(source, target)
    (folder / SETS_FILE).unlink()
    return {name: folder / Path(member).name for member, name in members}
