"""Moves a whole artifact into its folder, in one step wherever that can be done."""

import contextlib
import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from tunery.manifest import ARTIFACTS, MANIFEST

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(directory: Path, is_whole: bool = True) -> Iterator[Path]:
    """A folder to fill. Its files reach `directory` if the block ends well, and else nothing does.

    A whole artifact leaves no file of an earlier one, such as a bundle that the new one lacks.
    """
    folder = directory.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    is_replaced = not folder.exists() or (is_whole and _can_be_swapped(folder))
    staging = (folder.parent if is_replaced else folder) / f".tunery-{uuid.uuid4().hex[:12]}"
    staging.mkdir()
    try:
        yield staging
        if not (is_replaced and _replace(folder, staging)):
            _merge(staging, folder, is_whole)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _can_be_swapped(folder: Path) -> bool:
    """Not one with files of the user's own, nor one that a mount or this process holds on to."""
    return (
        set(os.listdir(folder)) <= set(ARTIFACTS)  # noqa: PTH208
        and folder != Path.cwd()
        and os.access(folder.parent, os.W_OK)
        and not os.path.ismount(folder)
    )


def _replace(folder: Path, staging: Path) -> bool:
    if not folder.exists():
        with contextlib.suppress(OSError):  # Another process has just made it.
            staging.rename(folder)
            return True
    if sys.platform != "linux" or not _can_be_swapped(folder):
        return False
    old, new = folder.stat(), staging.stat()
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange is None or (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        return False
    shutil.copymode(folder, staging)
    return exchange(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0


def _merge(staging: Path, folder: Path, is_whole: bool) -> None:
    """File by file. The manifest goes last, so `load` refuses whatever lies there in between."""
    files = sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST)
    if is_whole and (folder / MANIFEST).exists():
        for name in set(ARTIFACTS) - {file.name for file in files}:
            (folder / name).unlink(missing_ok=True)
    for file in files:
        shutil.move(file, folder / file.name)
