"""Downloads from a blob folder. With S3 the links lead to the bucket, not here."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from apiflask import APIBlueprint
from flask import request
from werkzeug import Response
from werkzeug.utils import send_file
from werkzeug.wsgi import ClosingIterator, FileWrapper

from tunery.digests import FileDigest
from tunery.errors import DamagedError
from tunery_api.access import needs
from tunery_api.context import store
from tunery_api.problems import StatusError
from tunery_storage.blobs import FolderBlobs

blueprint = APIBlueprint("blobs", __name__, url_prefix="/v1/blobs", enable_openapi=False)

_CHUNK = 2**17


@blueprint.get("/<sha256>/<name>")
@needs(None)
def download(sha256: str, name: str) -> Response:
    blobs, files = store().blobs, store().files
    expires, signature = request.args.get("expires", ""), request.args.get("signature", "")
    if not (
        isinstance(blobs, FolderBlobs)
        and len(list(request.args.items(multi=True))) == 2
        and blobs.link_is_valid(sha256, name, expires, signature)
    ):
        detail = "This link has expired or was changed. List the job's artifacts for a new one."
        raise StatusError(403, "invalid_link", detail)
    gone = DamagedError("blob_damaged", f"{name} is missing or damaged. Submit the job again.")
    environ = request.environ | {"wsgi.file_wrapper": lambda file, _: FileWrapper(file, _CHUNK)}
    try:
        path = blobs.path(sha256)
        if not files.are_sound([blob := FileDigest(sha256=sha256, size=path.stat().st_size)]):
            raise gone
        response = send_file(
            path,
            environ,
            "application/octet-stream",
            as_attachment=True,
            download_name=name,
            etag=sha256,
        )
    except FileNotFoundError as error:
        raise gone from error
    if response.status_code == 200:
        chunks = _checked(response.iter_encoded(), blob, partial(files.suspect, sha256))
        response.response = ClosingIterator(chunks, getattr(response.response, "close", None))
    return response


def _checked(
    chunks: Iterable[bytes], blob: FileDigest, on_damage: Callable[[], None]
) -> Iterator[bytes]:
    """The last chunk is held back, so that a damaged file never arrives whole."""
    digest, left, last = hashlib.sha256(), blob.size, b""
    for chunk in chunks:
        digest.update(chunk)
        if (left := left - len(chunk)) <= 0:
            last = chunk
            break
        yield chunk
    if digest.hexdigest() != blob.sha256:
        on_damage()
        raise DamagedError("blob_damaged", f"Stored file {blob.sha256[:12]} is damaged.")
    yield last
