"""A model's files, read as the service would read an upload, for commands that make no job."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunery.documents import Model
from tunery.sample_files import not_of_the_model
from tunery_common.limits import Limits
from tunery_compiler.frontend.source import Source
from tunery_formats.uploads import MAIN_FILE, PARAMS_FILE, SYMBOL_FILE, Upload, inspect_model


@contextlib.contextmanager
def local_model(files: Sequence[Path]) -> Iterator[tuple[Model, Source]]:
    """The source has no set of shapes yet."""
    with tempfile.TemporaryDirectory(prefix="tunery-") as name:
        unpacked, folder = Path(name, "unpacked"), Path(name, "model")
        unpacked.mkdir()
        uploads = [Upload(name=file.name, path=file.absolute()) for file in files]
        contents = inspect_model(uploads, unpacked, Limits())
        if arrays := contents.unused_arrays(uploads):
            raise not_of_the_model([upload.name for upload in arrays])
        for place, path in contents.files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / place)  # ONNX refuses external data behind a link.
        if MAIN_FILE in contents.files:
            source = Source(folder / MAIN_FILE, [])
        else:
            source = Source(folder / SYMBOL_FILE, [], params=folder / PARAMS_FILE)
        yield Model(id="", **contents.model_dump(exclude={"files"})), source
