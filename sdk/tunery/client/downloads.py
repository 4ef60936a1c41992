"""Fetches an artifact's files. A broken transfer resumes, and a killed one leaves nothing."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from tunery.client.connection import Connection, TryAgain
from tunery.digests import FileDigest
from tunery.documents import Artifact
from tunery.errors import DamagedError, writing_to
from tunery.placing import check_output_folder, nearest_folder, staged


def download(
    server: Connection,
    wanted: Mapping[str, Artifact],
    directory: Path,
    *,
    is_whole: bool,
    new_link: Callable[[Artifact], str],
    on_progress: Callable[[int, int], None] | None,
) -> None:
    """Until all have arrived, the files have no names, so they end with this process."""
    coming = [(name, FileDigest(sha256=a.sha256, size=a.size)) for name, a in wanted.items()]
    done, total = 0, sum(artifact.size for artifact in wanted.values())

    def on_bytes(count: int) -> None:
        if on_progress:
            on_progress(done + count, total)

    with writing_to(directory), contextlib.ExitStack() as stack:
        check_output_folder(directory, wanted, coming)
        files: dict[str, IO[bytes]] = {}
        for name, artifact in wanted.items():
            files[name] = stack.enter_context(tempfile.TemporaryFile(dir=nearest_folder(directory)))
            _fetch(server, artifact, files[name], new_link, on_bytes)
            done += artifact.size
        with staged(directory, is_whole) as staging:
            for name, file in files.items():
                _move(file, staging / name)


def _fetch(
    server: Connection,
    artifact: Artifact,
    file: IO[bytes],
    new_link: Callable[[Artifact], str],
    on_bytes: Callable[[int], None],
) -> None:
    links = [artifact.url]

    def fetch() -> None:
        if file.tell() < artifact.size:
            url = links.pop() if links else new_link(artifact)  # The first may have expired.
            server.copy_link(url, artifact.name, file, on_bytes)
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != artifact.sha256:  # type: ignore[call-overload]
            file.seek(file.truncate(0))
            message = f"{artifact.name} does not match its digest."
            raise TryAgain(DamagedError("download_failed", message), most_tries=2)

    server.retrying(fetch, progress=file.tell)


def _move(source: IO[bytes], path: Path) -> None:
    with source, path.open("wb") as file:
        source.seek(0)
        shutil.copyfileobj(source, file)
        file.flush()
        os.fsync(file.fileno())
