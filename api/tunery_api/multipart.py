"""Streams a request's files to disk as they arrive, so that size costs no memory."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import parse_form_data

from tunery.errors import InputError, quoted
from tunery_api.context import store
from tunery_api.problems import StatusError
from tunery_common.scratch import scratch_folder
from tunery_formats.uploads import Upload

Parts = dict[str, list[Upload]]

_MAX_FIELD_BYTES = 2**20
_STALL_S = 300


@contextlib.contextmanager
def received_files() -> Iterator[Parts]:
    with received_form() as (_, parts):
        yield parts


@contextlib.contextmanager
def received_form() -> Iterator[tuple[dict[str, str], Parts]]:
    """Its fields, and its files by part name. A client's file names never become paths."""
    store().sweep()
    store().check_room()
    limits, paths = store().settings.limits, list[Path]()
    if connection := request.environ.get("gunicorn.socket"):
        connection.settimeout(_STALL_S)  # Or a client that vanishes keeps a thread for ever.
    with scratch_folder(store().settings.scratch, "upload-") as folder:
        with contextlib.ExitStack() as opened:

            def new_file(*_: Any, **__: Any) -> IO[bytes]:
                opened.close()  # There can be more parts than a process may have open files.
                paths.append(folder / str(len(paths)))
                limits.check("archive_members", len(paths), "The upload has too many files")
                return opened.enter_context(paths[-1].open("wb"))

            try:
                _, fields, files = parse_form_data(
                    request.environ,
                    stream_factory=new_file,
                    max_content_length=limits.upload_bytes,
                    max_form_memory_size=_MAX_FIELD_BYTES,
                    max_form_parts=limits.archive_members + 1,
                )
            except RequestEntityTooLarge as error:
                if (request.content_length or math.inf) <= limits.upload_bytes:
                    raise wrong_parts({}, "files alone, and no long or many fields") from error
                message = f"The upload is larger than {limits.describe('upload_bytes')}."
                raise StatusError(413, "upload_too_large", message) from error
        parts: Parts = {}
        for part, file in files.items(multi=True):
            upload = Upload(name=file.filename or part, path=Path(file.stream.name))
            if file.filename or upload.path.stat().st_size:  # A browser sends a field left empty.
                parts.setdefault(part, []).append(upload)
        yield fields.to_dict(), parts


def wrong_parts(parts: Parts, wanted: str) -> InputError:
    return InputError(
        "invalid_request",
        f"Send multipart/form-data with {wanted}. This request's file parts: {quoted(parts)}.",
    )
