"""Files as users send them, read in the test's own process."""

import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tunery_common.limits import Limits
from tunery_formats.archives import unpacked
from tunery_formats.model_files import read_model
from tunery_formats.uploads import Upload


def uploads(*paths):
    return [Upload(name=path.name, path=path) for path in paths]


def read(*paths, **limits):
    folder, limits = Path(tempfile.mkdtemp(dir=paths[0].parent)), Limits(**limits)
    return read_model(unpacked(uploads(*paths), folder, limits), folder, limits)


def written(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def stored(contents):
    """All that the service keeps of a model."""
    files = {name: path.read_bytes() for name, path in contents.files.items()}
    return files, contents.format, contents.inputs, contents.outputs


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(files, compression="gz"):
    """A member whose content is text is a link to that place."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.type = tarfile.DIRTYPE if name.endswith("/") else entry.type
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
