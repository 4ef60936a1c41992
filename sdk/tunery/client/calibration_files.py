"""Which of a user's files are calibration data. Others, such as a README, are passed over."""

import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from tunery.errors import InputError, reading_files, some
from tunery.sample_files import is_clutter

_SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")


def calibration_files(place: Path) -> list[tuple[str, Path]]:
    """A folder's .npz files, by their names within it. Anything else is taken for an archive."""
    with reading_files():
        if place.is_dir():
            found = {encodable(p.relative_to(place).as_posix()): p for p in _walk(place, set())}
            files = [(name, found[name]) for name in sorted(found) if names_a_set(name)]
            if not files:
                raise no_sets(str(place), sorted(found))
        else:
            files = [(encodable(place.name), place)]
        for _, path in files:
            if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
                raise OSError(errno.EINVAL, "It is no plain file", str(path))
            path.open("rb").close()
    return files


def names_a_set(name: str) -> bool:
    return name.lower().endswith(".npz") and not is_clutter(PurePosixPath(name))


def no_sets(place: str, names: Sequence[str]) -> InputError:
    others = [name for name in names if PurePosixPath(name).name not in _SYSTEM_FILES]
    return InputError(
        "invalid_calibration",
        f"There is no .npz file in {place}{f', only {some(others, most=3)}' * bool(others)}. "
        "Calibration data is a folder, or a zip or tar archive, with one .npz file for each set of "
        "inputs. Prepare each set as the model takes it, and write it with "
        "numpy.savez(path, input_name=array, ...).",
    )


def encodable(name: str) -> str:
    return name.encode(errors="replace").decode()  # A file's name need not be UTF-8.


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    """It follows links, and enters each folder once."""
    seen.add(os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if is_clutter(PurePosixPath(path.name)):
            continue
        if not path.is_dir():
            yield path
        elif os.path.realpath(path) not in seen:
            yield from _walk(path, seen)
