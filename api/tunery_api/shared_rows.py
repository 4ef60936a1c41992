"""Rows of numbers that the processes of one replica share. They are made before the fork."""

import contextlib
import fcntl
import os
import struct
import threading
from collections.abc import Iterator

_NAME_BYTES = 256
# For all rows: Linux sees a deadlock if a process waits for one file while it has locked another.
_ONE_THREAD = threading.Lock()


class SharedRows:
    """They lie in memory that has no path, so they need no disk and leave nothing behind."""

    def __init__(self, width: int) -> None:
        self._layout = struct.Struct(f"{_NAME_BYTES}p{width}d")
        self._zeros = [0.0] * width
        self._file = os.memfd_create("tunery-shared-rows")
        self._places: dict[str, int] = {}  # Rows are only added, so a place never changes.

    def __del__(self) -> None:
        os.close(self._file)

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[list[float]]:
        """The row, to change in place. A new one holds zeros."""
        with self._locked():
            if name not in self._places:
                self._places = {each: n for n, each in enumerate(self._read_all())}
            place = self._places.setdefault(name, len(self._places)) * self._layout.size
            stored = os.pread(self._file, self._layout.size, place)
            row = list(self._layout.unpack(stored)[1:] if stored else self._zeros)
            try:
                yield row
            finally:
                os.pwrite(self._file, self._layout.pack(name.encode(), *row), place)

    def read(self) -> dict[str, list[float]]:
        with self._locked():
            return self._read_all()

    def _read_all(self) -> dict[str, list[float]]:
        content = os.pread(self._file, os.fstat(self._file).st_size, 0)
        return {name.decode(): row for name, *row in self._layout.iter_unpack(content)}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel frees the lock of a process that dies, and gunicorn kills one that freezes."""
        with _ONE_THREAD:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)
