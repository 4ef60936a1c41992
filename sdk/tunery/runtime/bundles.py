"""Takes from a bundle.tar.gz the files that a load reads."""

import contextlib
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from tunery.errors import InputError, last_line, writing_to
from tunery.native.binding import LOADED_FILES

_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error)
_OF_TVM = re.compile(r"runtime/lib/libtvm_\w+\.so")  # A GPU's model needs them.
_CHUNK = 2**20


@contextlib.contextmanager
def as_folder(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise InputError("invalid_artifact", f"{path} does not exist.")
    if path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tunery-") as name:
        folder = Path(name)
        try:
            _unpack(path, folder)
            yield folder
        except InputError as error:  # The temporary folder means nothing to the caller.
            raise InputError(error.code, error.message.replace(name, str(path))) from error


def _unpack(path: Path, folder: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if member.isfile() and (name in LOADED_FILES or _OF_TVM.fullmatch(name)):
                    _extract(archive, member, folder / name)
    except _DAMAGE as error:
        cause = "" if "could not be opened" in str(error) else f" ({last_line(error)})"
        raise InputError(
            "invalid_artifact",
            f"{path} is no whole bundle{cause}. Give the folder that `tunery compile` wrote, or "
            "its bundle.tar.gz.",
        ) from error


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    source = archive.extractfile(member)
    assert source is not None
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(source, file, _CHUNK)
