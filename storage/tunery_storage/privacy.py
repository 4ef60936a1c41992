"""Keeps what Tunery stores from the machine's other accounts."""

import contextlib
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path

from tunery.errors import InputError
from tunery_common.settings import Settings

logger = logging.getLogger(__name__)

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_HOME_FOLDERS = ("blobs", "runtimes", "scratch")


def prepare_home(settings: Settings) -> None:
    """Create it, and make it private. In a shared folder, only our own files become so."""
    try:
        make_private_folder(settings.home, lambda folder: folder.name in _HOME_FOLDERS)
        settings.scratch.mkdir(stat.S_IRWXU, exist_ok=True)
    except OSError as error:
        message = f"TUNERY_HOME ({settings.home}) cannot be used: {error.strerror}."
        raise InputError("invalid_setting", message) from error
    restrict(settings.home / "broker.db")


def make_private_folder(folder: Path, is_ours: Callable[[Path], bool]) -> bool:
    """False if it also serves others, and so keeps its mode. `is_ours` judges its subfolders."""
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if folder.stat().st_mode & _OTHERS and _is_shared(folder, is_ours):
        return False
    restrict(folder)
    return True


def restrict(path: Path) -> None:
    """Take away the rights of all but its owner, if that is this account."""
    try:
        status = path.stat()
        if status.st_uid == os.geteuid() and status.st_mode & _OTHERS:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
    except FileNotFoundError:
        pass
    except OSError as error:  # Some file systems have no modes.
        logger.warning("%s stays open to other accounts: %s", path, error.strerror)


def _is_shared(folder: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Loose files, such as a log or the targets file, are no sign of another use."""
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return True
    if folder == Path(os.environ.get("HOME", "/")).resolve():
        return True
    for entry in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            is_foreign = entry.lstat().st_uid != status.st_uid
            if entry.name != "lost+found" and (
                is_foreign or (entry.is_dir() and not is_ours(entry))
            ):
                return True
    return False
