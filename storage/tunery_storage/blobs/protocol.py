"""What every blob store does."""

from pathlib import Path
from typing import Protocol

from tunery.digests import FileDigest
from tunery.errors import TuneryError


class BlobStore(Protocol):
    def put(self, source: Path) -> FileDigest:
        """Store a file whole or not at all. Storing it again repairs a damaged copy."""

    def get(self, blob: FileDigest, destination: Path) -> None:
        """Copy a blob to a file, or raise `blob_damaged` if it is missing or has changed."""

    def has(self, blob: FileDigest) -> bool:
        """Whether a blob of that name and size is stored."""

    def url(self, blob: FileDigest, name: str, lifetime_s: float) -> str:
        """A signed, expiring download link: absolute, or relative to the API's root."""

    def check(self) -> None:
        """Raise `UnavailableError` unless the store can be reached."""


def damaged(blob: FileDigest) -> TuneryError:
    return TuneryError(
        "blob_damaged",
        f"Stored file {blob.sha256[:12]} is missing or damaged. Upload the job's files again.",
    )


def check_copy(blob: FileDigest, copy: Path) -> None:
    if FileDigest.of(copy) != blob:
        copy.unlink()
        raise damaged(blob)
