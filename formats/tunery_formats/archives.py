"""Unpacks the archives among uploaded files. A member's name never becomes a path."""

import contextlib
import errno
import gzip
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from tunery.arrays import NPZ_DAMAGE
from tunery.errors import InputError, last_line
from tunery.sample_files import is_clutter
from tunery_common.limits import Limits
from tunery_formats.sniffing import ZIP_STARTS, describe_foreign_members, start_of
from tunery_formats.uploads import Upload

# Weights hardly compress. The base leaves room for a large model whose weights do.
_BASE_BYTES, _BYTES_PER_PACKED_BYTE = 4 * 2**30, 16
_CHUNK = 2**20
_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
_TAR_STARTS = (b"BZh", b"\xfd7zXZ")
_GZIP_START, _TAR_MAGIC, _TAR_MAGIC_AT = b"\x1f\x8b", b"ustar", 257
_ZIP_NAME_IS_UTF8, _ZIP_IS_ENCRYPTED = 0x800, 0x1
_DAMAGE = (
    *(EOFError, RuntimeError, ValueError, OverflowError, zlib.error, lzma.LZMAError),
    *(gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile),
)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int  # As declared, or 0 if the format does not say.
    is_link: bool
    open: Callable[[], Any]


def unpacked(uploads: list[Upload], folder: Path, limits: Limits) -> list[Upload]:
    """The uploads, with the files of each archive in its place."""
    files: list[Upload] = []
    unpacker = _Unpacker(folder, sum(upload.path.stat().st_size for upload in uploads), limits)
    for upload in uploads:
        # Raw weights beside a model may begin like an archive.
        may_be_archive = len(uploads) == 1 or upload.name.lower().endswith(_SUFFIXES)
        if may_be_archive and _is_archive(start_of(upload.path)):
            files += unpacker.unpack(upload)
        elif len(uploads) == 1 or not is_clutter(PurePosixPath(upload.name)):
            files.append(upload)
    return files


def checked_npz_size(upload: Upload, limits: Limits) -> int:
    """What its arrays take unpacked, as it declares. Whoever reads them reports any damage."""
    sizes = []
    with contextlib.suppress(*NPZ_DAMAGE), zipfile.ZipFile(upload.path) as archive:
        sizes = [member.file_size for member in archive.infolist()]
    limits.check("archive_members", len(sizes), f"{upload.name!r} has too many arrays")
    limits.check("unpacked_bytes", sum(sizes), f"{upload.name!r} is too large unpacked")
    return sum(sizes)


def _is_archive(start: bytes) -> bool:
    return start.startswith((*ZIP_STARTS, *_TAR_STARTS, _GZIP_START)) or _is_tar(start)


def _is_tar(start: bytes) -> bool:
    return start.startswith(_TAR_MAGIC, _TAR_MAGIC_AT)


class _Unpacker:
    def __init__(self, folder: Path, packed_size: int, limits: Limits) -> None:
        self._limits = limits
        self._folder = folder
        self._plausible_size = _BASE_BYTES + _BYTES_PER_PACKED_BYTE * packed_size
        self._size = self._count = 0

    def unpack(self, archive: Upload) -> list[Upload]:
        files = []
        try:
            for member in _members(archive):
                self._count += 1
                self._check_room(archive, member.size)
                name = _inner_name(archive, member)
                if name is None:
                    self._size += member.size
                else:
                    files.append(Upload(name=name, path=self._extract(archive, member)))
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # The disk's fault. Damage gives no number, or that of a bad seek.
            raise _invalid(
                archive, f"is cut off or damaged ({last_line(error)}). Copy or pack it again"
            ) from error
        if foreign := describe_foreign_members([file.name for file in files]):
            raise InputError("invalid_model", f"{archive.name!r} is {foreign}.")
        if not files:
            raise _invalid(archive, "holds no file. Pack it again")
        return files

    def _extract(self, archive: Upload, member: _Member) -> Path:
        path = self._folder / f"member{self._count}"
        with member.open() as source, path.open("wb") as target:
            while chunk := source.read(_CHUNK):
                self._check_room(archive, len(chunk))
                self._size += target.write(chunk)
        return path

    def _check_room(self, archive: Upload, size: int) -> None:
        if self._size + size > self._plausible_size:
            raise _invalid(archive, "unpacks to far more than its size. Send the files unpacked")
        self._limits.check("archive_members", self._count, f"{archive.name!r} has too many members")
        self._limits.check(
            "unpacked_bytes", self._size + size, f"{archive.name!r} is too large unpacked"
        )


def _inner_name(archive: Upload, member: _Member) -> str | None:
    """None for what is no file of the user's."""
    # Tools on Windows write backslashes. A name that is not UTF-8 is still only a name.
    text = member.name.replace("\\", "/").encode(errors="replace").decode()
    name = PurePosixPath(text)
    if name.is_absolute() or ".." in name.parts:
        raise _invalid(
            archive, f"holds {text!r}, which lies outside it. Pack it from the files' own folder"
        )
    if text.endswith("/") or is_clutter(name):
        return None
    if member.is_link:
        raise _invalid(archive, f"holds {text!r} as a link or a device. Pack the file itself")
    return str(name)


def _members(archive: Upload) -> Iterator[_Member]:
    start = start_of(archive.path)
    if start.startswith(ZIP_STARTS):
        return _zip_members(archive)
    if start.startswith(_GZIP_START):
        with gzip.open(archive.path) as inside:
            is_tar = _is_tar(inside.read(tarfile.BLOCKSIZE))
        if not is_tar:
            name = PurePosixPath(archive.name)
            inner = name.stem if name.suffix.lower() == ".gz" else name.name
            return iter([_Member(inner, 0, False, partial(gzip.open, archive.path))])
    return _tar_members(archive)


def _zip_members(archive: Upload) -> Iterator[_Member]:
    with zipfile.ZipFile(archive.path) as packed:
        for entry in packed.infolist():
            if entry.flag_bits & _ZIP_IS_ENCRYPTED:
                raise _invalid(archive, "is protected by a password. Pack it without one")
            name = entry.filename
            if not entry.flag_bits & _ZIP_NAME_IS_UTF8:
                with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 and does not say so.
                    name = name.encode("cp437").decode()
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            yield _Member(name, entry.file_size, is_link, partial(packed.open, entry))


def _tar_members(archive: Upload) -> Iterator[_Member]:
    with tarfile.open(archive.path) as packed:
        for entry in packed:
            name = entry.name + "/" * entry.isdir()
            yield _Member(name, entry.size, not entry.isfile(), partial(packed.extractfile, entry))
        # Tar has no checksum of the data. That of the compression is checked at the very end.
        assert packed.fileobj is not None
        packed.fileobj.read(_CHUNK)


def _invalid(archive: Upload, problem: str) -> InputError:
    return InputError("invalid_archive", f"{archive.name!r} {problem}.")
