"""Downloads from a blob folder. With S3 the links lead to the bucket, not here."""

from apiflask import APIBlueprint
from flask import Response, request, send_file

from tunery.errors import NotFoundError
from tunery_api.context import store
from tunery_api.problems import problem
from tunery_storage.blobs import FolderBlobs

blueprint = APIBlueprint("blobs", __name__, url_prefix="/v1/blobs", enable_openapi=False)


@blueprint.get("/<sha256>/<name>")
def download(sha256: str, name: str) -> Response:
    blobs = store().blobs
    expires, signature = request.args.get("expires", ""), request.args.get("signature", "")
    if not (
        isinstance(blobs, FolderBlobs) and blobs.link_is_valid(sha256, name, expires, signature)
    ):
        detail = "This link has expired or was changed. List the job's artifacts for a new one."
        return problem(403, "invalid_link", detail)
    try:
        return send_file(
            blobs.path(sha256),
            "application/octet-stream",
            as_attachment=True,
            download_name=name,
            etag=sha256,
        )
    except FileNotFoundError as error:
        raise NotFoundError("blob_missing", f"{name} is gone. Submit the job again.") from error
