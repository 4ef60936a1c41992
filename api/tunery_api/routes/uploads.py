"""Uploading models, samples, calibration data and pins."""

from apiflask import APIBlueprint

from tunery.documents import Calibration, CalibrationLookup, Model, ModelLookup, Pin, Samples
from tunery.errors import NotFoundError
from tunery_api.context import project, store
from tunery_api.ingestion import (
    ingest_calibration,
    ingest_model,
    ingest_samples,
    known_calibration,
    known_model,
)
from tunery_api.multipart import received_files, received_form, takes_files, wrong_parts
from tunery_common.record_files import check_entries
from tunery_storage.uploads import PIN_FILE, content_id

blueprint = APIBlueprint("uploads", __name__, url_prefix="/v1")

_UNKNOWN_FILES = "The server does not have these files. Upload them."


@blueprint.post("/models")
@blueprint.output(Model, status_code=201)
@takes_files
def upload_model() -> Model:
    """Upload an ONNX or MXNet model: its files in any order, or one archive of them."""
    return ingest_model(received_files())


@blueprint.post("/models/lookup")
@blueprint.input(ModelLookup, arg_name="wanted")
@blueprint.output(Model)
def look_up_model(wanted: ModelLookup) -> Model:
    """Give what an upload of these files would, if the project has sent them before."""
    if model := known_model(wanted.files):
        return model
    raise NotFoundError("model_not_found", _UNKNOWN_FILES)


@blueprint.post("/samples")
@blueprint.output(Samples, status_code=201)
@takes_files
def upload_samples() -> Samples:
    """Upload inputs to verify with, and optionally the outputs that they must give."""
    return ingest_samples(received_files())


@blueprint.post("/calibrations")
@blueprint.output(Calibration, status_code=201)
@takes_files
def upload_calibration() -> Calibration:
    """Upload calibration data: .npz files with one set of inputs each, or an archive of them."""
    form, parts = received_form()
    if parts.keys() != {"file"}:
        raise wrong_parts(parts, "parts named 'file', as in curl -F file=@calibration.zip")
    return ingest_calibration(parts["file"], form.get("name", ""))


@blueprint.post("/calibrations/lookup")
@blueprint.input(CalibrationLookup, arg_name="wanted")
@blueprint.output(Calibration)
def look_up_calibration(wanted: CalibrationLookup) -> Calibration:
    """Give what an upload of these files would, if the project has sent them before."""
    if calibration := known_calibration(wanted):
        return calibration
    raise NotFoundError("calibration_not_found", _UNKNOWN_FILES)


@blueprint.post("/pins")
@blueprint.output(Pin, status_code=201)
@takes_files
def upload_pin() -> Pin:
    """Upload a job's `records.jsonl`, for other jobs to be pinned to. It enters no record store."""
    parts = received_files()
    if parts.keys() != {"file"} or len(parts["file"]) > 1:
        raise wrong_parts(parts, "one part named 'file', as in curl -F file=@records.jsonl")
    (upload,) = parts["file"]
    count = check_entries(upload.path, upload.name)
    files = {PIN_FILE: store().files.put(upload.path)}
    return store().pins.add(project(), Pin(id=content_id(files), records=count), files)
