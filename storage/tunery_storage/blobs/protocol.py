"""What every blob store does. `Files` keeps account of what lies in one."""

from pathlib import Path
from typing import Protocol

from tunery.digests import FileDigest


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

    def check(self) -> None:
        """Raise unless the store can be reached."""

    def sweep(self) -> None:
        """Remove what killed processes left half written."""
