"""Blobs in a folder. The API serves them, behind links that this store signs."""

import contextlib
import hmac
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from tunery.digests import FileDigest
from tunery.errors import UnavailableError
from tunery.scratch import scratch_folder, sweep

_STAGING = ".put-"


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root
        with self._disk():
            root.mkdir(parents=True, exist_ok=True)
            self._key = self._signing_key()

    def put(self, source: Path, blob: FileDigest) -> None:
        path = self.path(blob.sha256)
        with self._disk(), scratch_folder(self._root, _STAGING) as staging:
            partial = shutil.copyfile(source, staging / "blob")
            _flush(partial)
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
            for folder in (path.parent, self._root):  # Or a row could outlast its blob's name.
                _flush(folder)

    def get(self, blob: FileDigest, destination: Path) -> None:
        with self._disk(blob):
            shutil.copyfile(self.path(blob.sha256), destination)

    def digest(self, blob: FileDigest) -> str:
        with self._disk(blob):
            return FileDigest.of(self.path(blob.sha256)).sha256

    def stamp(self, blob: FileDigest) -> str:
        with self._disk(blob):
            status = self.path(blob.sha256).stat()
        return f"{status.st_size} {status.st_ctime_ns}"

    def delete(self, blob: FileDigest) -> None:
        with self._disk():
            self.path(blob.sha256).unlink(missing_ok=True)

    def url(self, blob: FileDigest, name: str, lifetime_s: float) -> str:
        expires = str(math.ceil(time.time() + lifetime_s))
        signature = self._sign(blob.sha256, name, expires)
        return f"v1/blobs/{blob.sha256}/{quote(name)}?expires={expires}&signature={signature}"

    def check(self) -> None:
        with self._disk(), tempfile.TemporaryFile(dir=self._root, buffering=0) as file:
            file.write(b"room")

    def sweep(self) -> None:
        sweep(self._root, _STAGING)

    def path(self, sha256: str) -> Path:
        return self._root / sha256[:2] / sha256

    def link_is_valid(self, sha256: str, name: str, expires: str, signature: str) -> bool:
        expected = self._sign(sha256, name, expires)
        signed = hmac.compare_digest(expected.encode(), signature.encode())
        return signed and time.time() <= int(expires)

    def _sign(self, sha256: str, name: str, expires: str) -> str:
        return hmac.new(self._key, f"{sha256}/{name}/{expires}".encode(), "sha256").hexdigest()

    def _signing_key(self) -> bytes:
        """It lies with the blobs, so that every process that serves them signs alike."""
        path = self._root / "signing.key"
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=self._root, buffering=0) as draft:
                draft.write(secrets.token_bytes(32))
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):  # Another process was first.
                    path.hardlink_to(draft.name)
        return path.read_bytes()

    @contextlib.contextmanager
    def _disk(self, may_be_missing: FileDigest | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if may_be_missing and isinstance(error, FileNotFoundError) and self._root.is_dir():
                raise
            message = f"The blob folder cannot be used: {error.strerror}."
            raise UnavailableError("storage_unavailable", message) from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
