"""Listing, exporting, importing and pruning a project's records."""

from typing import Any

from apiflask import APIBlueprint
from flask import Response

from tunery.record_files import MEDIA_TYPE, as_line, check_entries, read_entries
from tunery.record_types import (
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordPage,
    RecordPageRequest,
)
from tunery_api.context import project, store
from tunery_api.multipart import received_files, wrong_parts

blueprint = APIBlueprint("records", __name__, url_prefix="/v1/records")

_LINES: Any = {200: {"description": "JSON Lines.", "content": {MEDIA_TYPE: {}}}}


@blueprint.get("")
@blueprint.input(RecordPageRequest, location="query", arg_name="wanted")
@blueprint.output(RecordPage)
def list_records(wanted: RecordPageRequest) -> RecordPage:
    """List the stored workloads and plans, each with its best record."""
    return store().record_keeping.page(project(), wanted)


@blueprint.get("/export")
@blueprint.input(ExportRequest, location="query", arg_name="wanted")
@blueprint.doc(responses=_LINES)
def export_records(wanted: ExportRequest) -> Response:
    """Stream records, as a file that `import` reads."""
    store().database.check()  # Once the stream has begun, its status cannot change.
    entries = store().record_keeping.export(project(), wanted)
    return Response(map(as_line, entries), content_type=MEDIA_TYPE)


@blueprint.post("/import")
@blueprint.output(Imported)
def import_records() -> Imported:
    """Merge files of records into the store. If any line is bad, nothing is imported."""
    with received_files(store().settings.scratch) as parts:
        if parts.keys() != {"file"}:
            raise wrong_parts(parts, "parts named 'file', as in curl -F file=@records.jsonl")
        for upload in parts["file"]:
            check_entries(upload.path, upload.name)
        entries = (entry for upload in parts["file"] for entry in read_entries(upload.path))
        return store().record_keeping.merge(project(), entries)


@blueprint.post("/prune")
@blueprint.input(PruneRequest, arg_name="wanted")
@blueprint.output(Pruned)
def prune_records(wanted: PruneRequest) -> Pruned:
    """Remove the records that no build needs, or forget workloads."""
    return store().record_keeping.prune(project(), wanted)
