"""Uploading models, samples and pins. Blobs are stored before the row that names them."""

from apiflask import APIBlueprint

from tunery.digests import FileDigest
from tunery.record_files import check_entries
from tunery.scratch import scratch_folder
from tunery.types import Model, Pin, Samples
from tunery_api.context import project, store
from tunery_api.multipart import received_files, wrong_parts
from tunery_formats.uploads import MAIN_FILE, Upload, inspect_arrays, inspect_model
from tunery_storage.uploads import PIN_FILE, SAMPLE_INPUTS, SAMPLE_OUTPUTS, content_id

blueprint = APIBlueprint("uploads", __name__, url_prefix="/v1")


@blueprint.post("/models")
@blueprint.output(Model, status_code=201)
def upload_model() -> Model:
    """Upload an ONNX or MXNet model: its files in any order, or one archive of them."""
    with received_files() as parts:
        if parts.keys() != {"file"}:
            raise wrong_parts(parts, "parts named 'file', as in curl -F file=@model.onnx")
        return _known_model(parts["file"]) or _new_model(parts["file"])


@blueprint.post("/samples")
@blueprint.output(Samples, status_code=201)
def upload_samples() -> Samples:
    """Upload inputs to verify with, and optionally the outputs that they must give."""
    with received_files() as parts:
        uploads = {
            role: parts[role][0] for role in (SAMPLE_INPUTS, SAMPLE_OUTPUTS) if role in parts
        }
        if SAMPLE_INPUTS not in uploads or sum(map(len, parts.values())) != len(uploads):
            raise wrong_parts(parts, "one part named 'inputs', and at most one named 'outputs'")
        inputs, *outputs = inspect_arrays(list(uploads.values()), store().settings.limits)
        files = {role: store().files.put(upload.path) for role, upload in uploads.items()}
    samples = Samples(id=content_id(files), inputs=inputs, outputs=outputs[0] if outputs else None)
    store().samples.add(project(), samples, files)
    return samples


@blueprint.post("/pins")
@blueprint.output(Pin, status_code=201)
def upload_pin() -> Pin:
    """Upload a job's `records.jsonl`, for other jobs to be pinned to. It enters no record store."""
    with received_files() as parts:
        if parts.keys() != {"file"} or len(parts["file"]) > 1:
            raise wrong_parts(parts, "one part named 'file', as in curl -F file=@records.jsonl")
        (upload,) = parts["file"]
        count = check_entries(upload.path, upload.name)
        files = {PIN_FILE: store().files.put(upload.path)}
    pin = Pin(id=content_id(files), records=count)
    store().pins.add(project(), pin, files)
    return pin


def _known_model(uploads: list[Upload]) -> Model | None:
    """A single file that was read before need not be read again."""
    if len(uploads) > 1:
        return None
    path = uploads[0].path
    stored = store().models.find(project(), content_id({MAIN_FILE: FileDigest.of(path)}))
    if stored is None:
        return None
    # Uploading again is how a lost or damaged blob is repaired.
    store().models.add(project(), stored.document, {MAIN_FILE: store().files.put(path)})
    return stored.document


def _new_model(uploads: list[Upload]) -> Model:
    with scratch_folder(store().settings.scratch, "upload-") as folder:
        contents = inspect_model(uploads, folder, store().settings.limits)
        files = {name: store().files.put(path) for name, path in contents.files.items()}
    model = Model(
        id=content_id(files),
        format=contents.format,
        inputs=contents.inputs,
        outputs=contents.outputs,
    )
    store().models.add(project(), model, files)
    return model
