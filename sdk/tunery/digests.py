"""A file's SHA-256 and size, by which it is named and checked."""

import hashlib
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
