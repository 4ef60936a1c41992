"""Listing, exporting, importing and pruning a project's records."""

from typing import Any

from apiflask import APIBlueprint
from flask import Response, request

from tunery.documents.records import (
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordPage,
    RecordPageRequest,
    RecordPlace,
)
from tunery_api.access import require
from tunery_api.context import project, store
from tunery_api.multipart import received_files, takes_files, wrong_parts
from tunery_common.record_files import MEDIA_TYPE, as_line, check_entries, read_entries
from tunery_storage.tables import POOL

blueprint = APIBlueprint("records", __name__, url_prefix="/v1/records")

_LINES: Any = {200: {"description": "JSON Lines.", "content": {MEDIA_TYPE: {}}}}


@blueprint.get("")
@blueprint.input(RecordPageRequest, location="query", arg_name="wanted")
@blueprint.output(RecordPage)
def list_records(wanted: RecordPageRequest) -> RecordPage:
    """List the stored workloads and plans, each with its best record."""
    return store().record_admin.page(_owner(wanted), wanted)


@blueprint.get("/export")
@blueprint.input(ExportRequest, location="query", arg_name="wanted")
@blueprint.doc(responses=_LINES)
def export_records(wanted: ExportRequest) -> Response:
    """Stream records, as a file that `import` reads."""
    store().database.check()  # Once the stream has begun, its status cannot change.
    entries = store().record_admin.export(_owner(wanted), wanted)
    return Response(map(as_line, entries), content_type=MEDIA_TYPE)


@blueprint.post("/import")
@blueprint.input(RecordPlace, location="query", arg_name="place")
@blueprint.output(Imported)
@takes_files
def import_records(place: RecordPlace) -> Imported:
    """Merge files of records into the store. If any line is bad, nothing is imported."""
    owner = _owner(place)
    parts = received_files()
    if parts.keys() != {"file"}:
        raise wrong_parts(parts, "parts named 'file', as in curl -F file=@records.jsonl")
    for upload in parts["file"]:
        check_entries(upload.path, upload.name)
    entries = (entry for upload in parts["file"] for entry in read_entries(upload.path))
    return store().record_admin.merge(owner, entries)


@blueprint.post("/prune")
@blueprint.input(PruneRequest, arg_name="wanted")
@blueprint.output(Pruned)
def prune_records(wanted: PruneRequest) -> Pruned:
    """Remove the records that no build needs, or forget workloads."""
    return store().record_admin.prune(_owner(wanted), wanted)


def _owner(place: RecordPlace) -> str:
    if not place.pool:
        return project()
    if request.method == "POST":
        require("pool")
    return POOL
