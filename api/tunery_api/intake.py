"""From received files to a stored model or samples. Blobs are stored before their row."""

import contextlib
from collections.abc import Sequence

from tunery.digests import FileDigest
from tunery.scratch import scratch_folder
from tunery.types import Model, NamedDigest, Samples
from tunery_api.context import project, store
from tunery_api.multipart import Parts, wrong_parts
from tunery_formats.uploads import MAIN_FILE, Upload, inspect_arrays, inspect_model
from tunery_storage.files import NotHeld
from tunery_storage.uploads import SAMPLE_INPUTS, SAMPLE_OUTPUTS, content_id

_LONGEST_NAME = 200


def take_model(parts: Parts) -> Model:
    if parts.keys() != {"file"}:
        raise wrong_parts(parts, "parts named 'file', as in curl -F file=@model.onnx")
    uploads = parts["file"]
    digests = [
        NamedDigest.model_construct(name=upload.name, sha256=FileDigest.of(upload.path).sha256)
        for upload in uploads
    ]
    model = _read_before(uploads, digests) or _new_model(uploads)
    store().fingerprints.add(project(), digests, model.id)
    return model


def known_model(files: Sequence[NamedDigest]) -> Model | None:
    """None too if a stored file is lost or damaged, which uploading again repairs."""
    store().check_room()
    model_id = store().fingerprints.model_id(project(), files) or _as_sole_file(files)
    stored = store().models.find(project(), model_id) if model_id else None
    if stored and store().files.are_sound(stored.files.values()):
        with contextlib.suppress(NotHeld):  # Adding it counts as a use, so it is kept.
            return store().models.add(project(), stored.document, stored.files)
    return None


def take_samples(parts: Parts) -> Samples:
    uploads = {role: parts[role][0] for role in (SAMPLE_INPUTS, SAMPLE_OUTPUTS) if role in parts}
    if SAMPLE_INPUTS not in uploads or sum(map(len, parts.values())) != len(uploads):
        raise wrong_parts(parts, "one part named 'inputs', and at most one named 'outputs'")
    inputs, *outputs = inspect_arrays(list(uploads.values()), store().settings.limits)
    files = {role: store().files.put(upload.path) for role, upload in uploads.items()}
    samples = Samples(id=content_id(files), inputs=inputs, outputs=outputs[0] if outputs else None)
    return store().samples.add(project(), samples, files)


def _as_sole_file(files: Sequence[NamedDigest]) -> str | None:
    """The id that they would have as a plain ONNX file."""
    return None if files[1:] else content_id({MAIN_FILE: files[0]})


def _read_before(uploads: list[Upload], digests: list[NamedDigest]) -> Model | None:
    model_id = _as_sole_file(digests)
    if stored := store().models.find(project(), model_id) if model_id else None:
        files = {MAIN_FILE: store().files.put(uploads[0].path)}
        return store().models.add(project(), stored.document, files)
    return None


def _new_model(uploads: list[Upload]) -> Model:
    with scratch_folder(store().settings.scratch, "upload-") as folder:
        contents = inspect_model(uploads, folder, store().settings.limits)
        files = {name: store().files.put(path) for name, path in contents.files.items()}
    name = contents.name.rpartition("/")[2][:_LONGEST_NAME]
    model = Model(
        id=content_id(files),
        name="".join(filter(str.isprintable, name)),
        format=contents.format,
        inputs=contents.inputs,
        outputs=contents.outputs,
    )
    return store().models.add(project(), model, files)
