"""Blobs in a folder. The API serves them, behind links that this store signs."""

import contextlib
import hmac
import itertools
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
from tunery_storage.blobs.protocol import BLOB, OWNER_FILE, SHARD
from tunery_storage.privacy import make_private_folder, restrict

_STAGING, _KEY = ".put-", "signing.key"


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root
        with self._disk():
            if not make_private_folder(root, _is_ours):
                for path in (root / _KEY, root / OWNER_FILE, *filter(_is_ours, self._shards())):
                    restrict(path)
            self._key = self._signing_key()

    def put(self, source: Path, blob: FileDigest) -> None:
        path = self.path(blob.sha256)
        with self._disk(), scratch_folder(self._root, _STAGING) as staging:
            partial = shutil.copyfile(source, staging / "blob")
            restrict(partial)
            _flush(partial)
            path.parent.mkdir(0o700, exist_ok=True)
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

    def names(self) -> Iterator[str]:
        with self._disk():
            for path in (path for folder in self._shards() for path in folder.glob("*")):
                if sha256 := _blob_name(path):
                    yield sha256

    def read_owner(self) -> bytes | None:
        with self._disk(), contextlib.suppress(FileNotFoundError):
            return (self._root / OWNER_FILE).read_bytes()
        return None

    def write_owner(self, content: bytes) -> None:
        with self._disk():
            _create(self._root / OWNER_FILE, content)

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
        path = self._root / _KEY
        if not path.exists():
            _create(path, secrets.token_bytes(32))
        return path.read_bytes()

    def _shards(self) -> list[Path]:
        return [path for path in self._root.glob("??") if SHARD.fullmatch(path.name)]

    @contextlib.contextmanager
    def _disk(self, may_be_missing: FileDigest | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if may_be_missing and isinstance(error, FileNotFoundError) and self._root.is_dir():
                raise
            message = f"The blob folder cannot be used: {error.strerror}."
            raise UnavailableError("storage_unavailable", message) from error


def _blob_name(path: Path) -> str | None:
    found = BLOB.fullmatch(f"{path.parent.name}/{path.name}")
    return found["sha256"] if found else None


def _is_ours(folder: Path) -> bool:
    if SHARD.fullmatch(folder.name):  # So may a user's be named, such as `db`.
        return folder.is_dir() and all(map(_blob_name, itertools.islice(folder.glob("*"), 16)))
    return folder.name.startswith(_STAGING)


def _create(path: Path, content: bytes) -> None:
    """Whole, and unless another process was first."""
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        draft.write(content)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            path.hardlink_to(draft.name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
