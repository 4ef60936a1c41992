"""From received files to a stored upload. Blobs are stored before their row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from tunery.digests import FileDigest
from tunery.documents import (
    Calibration,
    CalibrationLookup,
    FixedTensor,
    Model,
    NamedDigest,
    Samples,
)
from tunery.documents.uploads import LONGEST_NAME
from tunery.sample_files import names_arrays, no_model, not_of_the_model
from tunery.scratch import scratch_folder
from tunery_api.context import project, store
from tunery_api.multipart import Parts, wrong_parts
from tunery_formats.calibration.stored import INDEX_FILE, SETS_FILE
from tunery_formats.uploads import (
    MAIN_FILE,
    ModelContents,
    Upload,
    inspect_arrays,
    inspect_calibration,
    inspect_model,
)
from tunery_storage.files import BlobRemoved
from tunery_storage.uploads import (
    SAMPLE_INPUTS,
    SAMPLE_OUTPUTS,
    Document,
    Stored,
    Uploads,
    content_id,
)


@dataclass(frozen=True)
class SampleFile:
    blob: FileDigest
    arrays: list[FixedTensor]


def ingest_model(parts: Parts) -> Model:
    return ingest_model_and_arrays(parts, takes_arrays=False)[0]


def ingest_model_and_arrays(parts: Parts, takes_arrays: bool = True) -> tuple[Model, list[Upload]]:
    """The model, and the files of arrays that came with it and are not its external data."""
    if parts.keys() != {"file"}:
        raise wrong_parts(parts, "parts named 'file', as in curl -F file=@model.onnx")
    uploads, arrays = parts["file"], list[Upload]()
    if all(names_arrays(upload.name) for upload in uploads):
        raise no_model([upload.name for upload in uploads])
    digests = [
        NamedDigest.model_construct(name=upload.name, sha256=FileDigest.of(upload.path).sha256)
        for upload in uploads
    ]
    name = uploads[0].name
    if (model := _read_before(uploads, digests)) is None:
        with scratch_folder(store().settings.scratch, "upload-") as folder:
            contents = inspect_model(uploads, folder, store().settings.limits)
            arrays = contents.unused_arrays(uploads)
            if arrays and not takes_arrays:
                raise not_of_the_model([upload.name for upload in arrays])
            model, name = _new_model(contents), contents.name
    store().fingerprints.add(project(), digests, model.id, shown_name(name))
    return store().models.add_name(project(), model, shown_name(name)), arrays


def known_model(files: Sequence[NamedDigest]) -> Model | None:
    """None too if a stored file is lost or damaged, which uploading again repairs."""
    store().check_room()
    known = store().fingerprints.find(project(), files)
    model_id, name = known or (_as_sole_file(files), files[0].name)
    stored = store().models.find(project(), model_id) if model_id else None
    # An upload refuses arrays that the model does not use, so a look-up must not find them.
    arrays = {file.sha256 for file in files if names_arrays(file.name)}
    if stored is None or not arrays <= {blob.sha256 for blob in stored.files.values()}:
        return None
    model = _if_sound(store().models, stored)
    return model and store().models.add_name(project(), model, shown_name(name or ""))


def ingest_calibration(uploads: list[Upload], name: str = "") -> Calibration:
    sent = CalibrationLookup.of([(upload.name, upload.path) for upload in uploads])
    with scratch_folder(store().settings.scratch, "upload-") as folder:
        calibration = inspect_calibration(uploads, folder, store().settings.limits)
        files = {each: store().files.put(folder / each) for each in (SETS_FILE, INDEX_FILE)}
    more = f" and {len(uploads) - 1} more" * (len(uploads) > 1)
    calibration.name = shown_name(name) or shown_name(uploads[0].name) + more
    # So that an error names a file as the user now calls it.
    calibration = store().calibrations.add(project(), calibration, files, replacing=True)
    store().fingerprints.add(project(), sent, calibration.id)
    return calibration


def known_calibration(files: CalibrationLookup) -> Calibration | None:
    store().check_room()
    known = store().fingerprints.find(project(), files)
    stored = store().calibrations.find(project(), known.upload_id) if known else None
    return _if_sound(store().calibrations, stored) if stored else None


def ingest_samples(parts: Parts) -> Samples:
    uploads = {role: parts[role][0] for role in (SAMPLE_INPUTS, SAMPLE_OUTPUTS) if role in parts}
    if SAMPLE_INPUTS not in uploads or sum(map(len, parts.values())) != len(uploads):
        raise wrong_parts(parts, "one part named 'inputs', and at most one named 'outputs'")
    return add_samples(*ingest_sample_files(list(uploads.values())))


def ingest_sample_files(uploads: list[Upload]) -> list[SampleFile]:
    described = inspect_arrays(uploads, store().settings.limits)
    blobs = [store().files.put(upload.path) for upload in uploads]
    return list(map(SampleFile, blobs, described))


def add_samples(inputs: SampleFile, outputs: SampleFile | None = None) -> Samples:
    files = {SAMPLE_INPUTS: inputs.blob} | ({SAMPLE_OUTPUTS: outputs.blob} if outputs else {})
    expected = outputs.arrays if outputs else None
    samples = Samples(id=content_id(files), inputs=inputs.arrays, outputs=expected)
    return store().samples.add(project(), samples, files)


def _if_sound(uploads: Uploads[Document], stored: Stored[Document]) -> Document | None:
    if store().files.are_sound(stored.files.values()):
        with contextlib.suppress(BlobRemoved):  # Adding it counts as a use, so it is kept.
            return uploads.add(project(), stored.document, stored.files)
    return None


def shown_name(file_name: str) -> str:
    return "".join(filter(str.isprintable, file_name.rpartition("/")[2][:LONGEST_NAME]))


def _as_sole_file(files: Sequence[NamedDigest]) -> str | None:
    """The id that they would have as a plain ONNX file."""
    return None if files[1:] else content_id({MAIN_FILE: files[0]})


def _read_before(uploads: list[Upload], digests: list[NamedDigest]) -> Model | None:
    model_id = _as_sole_file(digests)
    if stored := store().models.find(project(), model_id) if model_id else None:
        files = {MAIN_FILE: store().files.put(uploads[0].path)}
        return store().models.add(project(), stored.document, files)
    return None


def with_optional_inputs(stored: Stored[Model]) -> Model:
    """For a model whose upload an earlier release has read, which did not list them."""
    with scratch_folder(store().settings.scratch, "upload-") as folder:
        uploads = [Upload(name=name, path=folder / str(n)) for n, name in enumerate(stored.files)]
        for upload in uploads:
            store().files.get(stored.files[upload.name], upload.path)
        (unpacked := folder / "unpacked").mkdir()
        contents = inspect_model(uploads, unpacked, store().settings.limits)
    return stored.document.model_copy(update={"optional_inputs": contents.optional_inputs})


def _new_model(contents: ModelContents) -> Model:
    files = {name: store().files.put(path) for name, path in contents.files.items()}
    model = Model(
        id=content_id(files),
        name=shown_name(contents.name),
        format=contents.format,
        inputs=contents.inputs,
        outputs=contents.outputs,
        optional_inputs=contents.optional_inputs,
    )
    return store().models.add(project(), model, files)
