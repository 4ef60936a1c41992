"""Reads uploads in a child process, under caps, so that no file can bring the caller down."""

import subprocess
import threading
from pathlib import Path

from pydantic import BaseModel

from tunery.documents import Calibration, FixedTensor, JobError, TensorSpec
from tunery.errors import InputError
from tunery.sample_files import names_arrays
from tunery_common.full_disk import disk_full
from tunery_common.limits import Limits
from tunery_common.processes import describe_exit, helper_environment, module_command

# What a stored model's own files are called, so that its identity does not depend on their names.
MAIN_FILE = "tunery-main.onnx"
SYMBOL_FILE, PARAMS_FILE = "tunery-symbol.json", "tunery.params"

_TIMEOUT_S = 300
_READERS = threading.Semaphore(4)  # Each takes a core, and tens of megabytes or more.


class Upload(BaseModel):
    name: str
    path: Path


class ModelContents(BaseModel):
    """`files` maps each path inside the model's folder to the uploaded file that belongs there."""

    name: str  # Of the file with the graph.
    format: str
    files: dict[str, Path]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    optional_inputs: list[TensorSpec] = []

    def unused_arrays(self, uploads: list[Upload]) -> list[Upload]:
        """The files of arrays among them that are not the model's external data."""
        used = set(self.files.values())
        return [each for each in uploads if names_arrays(each.name) and each.path not in used]


class ReadRequest(BaseModel):
    uploads: list[Upload]
    limits: Limits
    folder: Path | None = None  # To unpack a model or calibration data in. Else they are arrays.
    is_calibration: bool = False


class ReadResult(BaseModel):
    model: ModelContents | None = None
    arrays: list[list[FixedTensor]] = []
    calibration: Calibration | None = None
    error: JobError | None = None
    is_disk_full: bool = False


def inspect_model(uploads: list[Upload], folder: Path, limits: Limits) -> ModelContents:
    """The files of the result may lie in `folder`."""
    model = _read_in_child(ReadRequest(uploads=uploads, folder=folder, limits=limits)).model
    assert model is not None
    return model


def inspect_arrays(uploads: list[Upload], limits: Limits) -> list[list[FixedTensor]]:
    """What each .npz file holds."""
    return _read_in_child(ReadRequest(uploads=uploads, limits=limits)).arrays


def inspect_calibration(uploads: list[Upload], folder: Path, limits: Limits) -> Calibration:
    """It leaves the files of `calibration.stored` in `folder`."""
    request = ReadRequest(uploads=uploads, folder=folder, limits=limits, is_calibration=True)
    calibration = _read_in_child(request).calibration
    assert calibration is not None
    return calibration


def _read_in_child(request: ReadRequest) -> ReadResult:
    try:
        with _READERS:
            reader = subprocess.run(
                module_command("tunery_formats.reader"),
                input=request.model_dump_json().encode(),
                stdout=subprocess.PIPE,
                env=helper_environment(),
                timeout=_TIMEOUT_S,
            )
    except subprocess.TimeoutExpired as error:
        message = f"Reading the upload took more than {_TIMEOUT_S} s."
        raise InputError("unreadable_upload", message) from error
    if reader.returncode != 0:
        message = f"The upload is damaged: reading it ended in {describe_exit(reader.returncode)}."
        raise InputError("unreadable_upload", message)
    result = ReadResult.model_validate_json(reader.stdout)
    if result.is_disk_full:
        raise disk_full()
    if result.error:
        raise result.error.as_exception()
    return result
