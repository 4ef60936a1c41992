"""What every blob store does. `Files` keeps account of what lies in one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from tunery.digests import FileDigest

OWNER_FILE = "tunery-owner.json"
SHARD = re.compile(r"[0-9a-f]{2}")
BLOB = re.compile(r"([0-9a-f]{2})/(?P<sha256>\1[0-9a-f]{62})")  # Below a store's root.


class BlobStore(Protocol):
    """Its faults are `UnavailableError`. A blob that is not there is `FileNotFoundError`."""

    def put(self, source: Path, blob: FileDigest) -> None:
        """Store a file whole or not at all, in place of any earlier copy."""

    def get(self, blob: FileDigest, destination: Path) -> None:
        """Copy what is stored under that name, unchecked."""

    def digest(self, blob: FileDigest) -> str:
        """The SHA-256 of what is stored under that name."""

    def stamp(self, blob: FileDigest) -> str:
        """Quick to get, and different whenever the blob has been given other content."""

    def delete(self, blob: FileDigest) -> None:
        """Remove it if it is there."""

    def url(self, blob: FileDigest, name: str, lifetime_s: float) -> str:
        """A signed, expiring download link: absolute, or relative to the API's root."""

    def names(self) -> Iterator[str]:
        """The SHA-256 of each blob, whoever stored it."""

    def read_owner(self) -> bytes | None:
        """The content of `OWNER_FILE`, if there is one."""

    def write_owner(self, content: bytes) -> None:
        """Where there was none. Of two that are written at once, either stays."""

    def check(self) -> None:
        """Raise unless the store can be reached."""

    def sweep(self) -> None:
        """Remove what killed processes left half written."""
