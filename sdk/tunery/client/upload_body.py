"""The files of an upload, as httpx reads them."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from tunery.errors import reading_files


class UploadFile(io.RawIOBase):
    """It is open only while it is sent: there can be more files than a process may have open."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self._path, self._on_read = path, on_read
        self._file: io.FileIO | None = None
        self._position = 0
        with reading_files(), path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._release()
        self._position = starts[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        with reading_files():
            if self._file is None:
                self._file = io.FileIO(self._path)
                self._file.seek(self._position)
            chunk = self._file.read(size)
        self._position += len(chunk)
        if not chunk:
            self._release()
        self._on_read(self._position)
        return chunk

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
