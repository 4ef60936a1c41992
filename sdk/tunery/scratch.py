"""Temporary folders that are removed even if their process is killed.

Each is locked while in use. The kernel frees a dead process's locks, so a sweep tells which are
left over at once, with no guess from their age. A name ends in a checksum of itself, by which a
sweep tells them from whatever else lies there.
"""

import contextlib
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

_HAS_LOCKS = sys.platform != "win32"  # The client runs there too.


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str, mode: int = 0o700) -> Iterator[Path]:
    while True:
        folder = parent / _with_checksum(prefix + secrets.token_hex(6))
        folder.mkdir(mode)
        with _removed_after(folder) as is_ours:
            if is_ours:  # Else a sweep came between making it and locking it.
                yield folder
                return


def sweep(parent: Path, prefix: str = "") -> None:
    for folder in parent.glob(f"{prefix}*") if _HAS_LOCKS else ():
        if folder.name == _with_checksum(folder.name.rpartition(".")[0]):
            with contextlib.suppress(OSError), _removed_after(folder):  # Some are other users'.
                pass


def _with_checksum(name: str) -> str:
    return f"{name}.{zlib.crc32(b'tunery ' + os.fsencode(name)):08x}"


@contextlib.contextmanager
def _removed_after(folder: Path) -> Iterator[bool]:
    """Says whether this process holds the folder. One that it does not hold is left alone."""
    with contextlib.ExitStack() as stack:
        try:
            if _HAS_LOCKS:
                _lock(folder, stack)
            is_ours = folder.exists()
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if is_ours:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield is_ours


def _lock(folder: Path, stack: contextlib.ExitStack) -> None:
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
