"""Checks the file that a command is to write. Only an earlier result may be replaced."""

import contextlib
import zipfile
from pathlib import Path

from tunery.documents.manifest import ARTIFACTS
from tunery.errors import ConflictError, InputError, writing_to
from tunery_common.record_files import read_entries


def check_outputs(outputs: Path, inputs: Path, artifact: Path) -> None:
    """The bundle's run.py has the same rules."""
    with writing_to(outputs):
        if not outputs.is_file():
            return
        if outputs.samefile(inputs):
            raise _in_the_way(outputs, "holds the inputs")
        for path in (artifact / name for name in ARTIFACTS):
            if path.exists() and outputs.samefile(path):
                raise _in_the_way(outputs, f"is the artifact's {path.name}")
        status = outputs.stat()
        # One that is only ever called .npz may be what an interrupted run has left.
        is_named_so = outputs.resolve().suffix == ".npz" and status.st_nlink == 1
        if status.st_size and not is_named_so and not _is_npz(outputs):
            raise _in_the_way(outputs, "is no .npz file")


def check_export(output: Path) -> None:
    with writing_to(output):
        if not (output.is_file() and output.stat().st_size):
            return
    with contextlib.suppress(InputError):
        if next(read_entries(output), None):
            return
    raise _in_the_way(output, "is no file of Tunery's records")


def _is_npz(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
    return False


def _in_the_way(path: Path, reason: str) -> ConflictError:
    message = f"{path} {reason}, and would be overwritten. Name another file."
    return ConflictError("file_in_the_way", message)
