"""Streams a request's files to disk as they arrive, so that size costs no memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from flask import request
from werkzeug.formparser import parse_form_data

from tunery.errors import InputError, quoted
from tunery_formats.uploads import Upload

_MAX_PARTS = 4096
_MAX_FIELD_BYTES = 2**20


@contextlib.contextmanager
def received_files(scratch: Path) -> Iterator[dict[str, list[Upload]]]:
    """The uploaded files by part name. A client's file names never become paths."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="upload-", dir=scratch))

        def new_file(*_: Any, **__: Any) -> IO[bytes]:
            return stack.enter_context(tempfile.NamedTemporaryFile(dir=folder))

        _, _, files = parse_form_data(
            request.environ,
            stream_factory=new_file,
            max_form_memory_size=_MAX_FIELD_BYTES,
            max_form_parts=_MAX_PARTS,
        )
        parts: dict[str, list[Upload]] = {}
        for part, file in files.items(multi=True):
            file.stream.flush()
            upload = Upload(name=file.filename or part, path=Path(file.stream.name))
            parts.setdefault(part, []).append(upload)
        yield parts


def wrong_parts(parts: dict[str, list[Upload]], wanted: str) -> InputError:
    return InputError(
        "invalid_request",
        f"Send multipart/form-data with {wanted}. This request's file parts: {quoted(parts)}.",
    )
