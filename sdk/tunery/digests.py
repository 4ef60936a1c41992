"""SHA-256 of files and of JSON values: how everything stored is named."""

import hashlib
import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel


class FileDigest(BaseModel, frozen=True):
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def json_digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
