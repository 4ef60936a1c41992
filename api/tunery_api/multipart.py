"""Streams a request's files to disk as they arrive, so that size costs no memory."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from flask import current_app, g, request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import parse_form_data

from tunery.errors import InputError, quoted
from tunery.scratch import scratch_folder
from tunery_api.context import store, threads
from tunery_api.problems import StatusError
from tunery_formats.uploads import Upload

Parts = dict[str, list[Upload]]
Form = tuple[dict[str, str], Parts]
_View = TypeVar("_View", bound=Callable[..., object])

_MAX_FIELD_BYTES = 2**20
_BUFFER_BYTES = 2**18


def takes_files(view: _View) -> _View:
    """Its files arrive before it is called, and last until it returns."""
    vars(view)["takes_files"] = True
    return view


def is_upload_view(view: object) -> bool:
    return getattr(view, "takes_files", False)


def is_upload() -> bool:
    view = current_app.view_functions.get(request.endpoint or "")
    return request.method == "POST" and is_upload_view(view)


def received_form() -> Form:
    """Its fields, and its files by part name. Or the error with which receiving them ended."""
    return g.received.result()


def received_files() -> Parts:
    return received_form()[1]


@contextlib.contextmanager
def receiving() -> Iterator[None]:
    """On the event loop."""
    stack, g.received = contextlib.ExitStack(), Future[Form]()
    try:
        try:
            g.received.set_result(_parse(threads().run("transfers", partial(_new_folder, stack))))
        except Exception as error:
            g.received.set_exception(error)
        yield
    finally:
        threads().run("transfers", stack.close)


def _new_folder(stack: contextlib.ExitStack) -> Path:
    store().sweep()
    store().check_room()
    return stack.enter_context(scratch_folder(store().settings.scratch, "upload-"))


class _File(io.FileIO):
    def write(self, data: Any) -> int:
        return threads().run("transfers", partial(super().write, data))


def _parse(folder: Path) -> Form:
    """A client's file names never become paths."""
    limits, paths = store().settings.limits, list[Path]()
    with contextlib.ExitStack() as opened:

        def new_file(*_: Any, **__: Any) -> IO[bytes]:
            opened.close()  # There can be more parts than a process may have open files.
            paths.append(folder / str(len(paths)))
            limits.check("archive_members", len(paths), "The upload has too many files")
            file = threads().run("transfers", partial(_File, paths[-1], "wb"))
            return opened.enter_context(io.BufferedWriter(file, _BUFFER_BYTES))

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
    return fields.to_dict(), parts


def wrong_parts(parts: Parts, wanted: str) -> InputError:
    return InputError(
        "invalid_request",
        f"Send multipart/form-data with {wanted}. This request's file parts: {quoted(parts)}.",
    )
