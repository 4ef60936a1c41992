"""Tells the files that Tunery wrote in a user's folder from the user's own.

A name proves nothing: `model.params` is also what MXNet's weights are called. A file is ours while
its digest is vouched for, by a manifest or a bundle beside it, or else by a receipt.
"""

import contextlib
import gzip
import os
import stat
import tarfile
import uuid
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

import pydantic_core
from pydantic import BaseModel

from tunery.digests import FileDigest
from tunery.documents.manifest import BUNDLE, MANIFEST, Manifest

RECEIPT = ".tunery-files.json"
BUNDLED_AT = 946_684_800  # The time of a bundle's members, by which we know one.

Written = tuple[str, FileDigest]  # A file's place in its folder, and its content.

_LARGEST_DOCUMENT = 2**26
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError)


class Receipt(BaseModel):
    format: Literal[1]
    files: list[Written]


def own_files(folder: Path, names: Iterable[str], coming: Collection[Written] = ()) -> set[Written]:
    """Ours among `names` and in the receipt. Nothing is lost with one that equals `coming`'s."""
    receipt = _receipt(folder)
    listed = receipt.files if receipt else []
    known = {*listed, *coming, *vouched_for(folder)}
    sizes = {(name, digest.size) for name, digest in known}
    found = set()
    for name in {*names, *(name for name, _ in listed)}:
        with contextlib.suppress(OSError):
            if (name, _size(folder / name)) in sizes:
                found.add((name, FileDigest.of(folder / name)))
    return found & known


def in_the_way(folder: Path, names: Iterable[str], own: Collection[Written]) -> list[str]:
    ours = {name for name, _ in own} | ({RECEIPT} if _receipt(folder) else set())
    return [n for n in (*names, RECEIPT) if n not in ours and os.path.lexists(folder / n)]


def vouched_for(folder: Path) -> set[Written]:
    """What needs no receipt. So a whole artifact has none, and is known wherever it is copied."""
    written: set[Written] = set()
    packed = None
    with contextlib.suppress(*_DAMAGE):
        packed = _manifest_in(folder / BUNDLE)
        written |= {*_listed_in(packed), (BUNDLE, FileDigest.of(folder / BUNDLE))}
    with contextlib.suppress(*_DAMAGE):
        listed = _listed_in(text := _read(folder / MANIFEST))
        # Nothing lists the manifest's digest, but its own artifact's bundle holds a copy.
        is_unedited = text == packed if listed <= written else _is_laid_out_by_us(text)
        written |= listed
        if is_unedited:
            written.add((MANIFEST, FileDigest.of(folder / MANIFEST)))
    return written


def write_receipt(folder: Path, files: Collection[Written]) -> None:
    if files:
        receipt = Receipt(format=1, files=sorted(files, key=lambda file: file[0]))
        partial = folder / f".tunery-{uuid.uuid4().hex[:12]}"
        try:
            partial.write_text(receipt.model_dump_json(), "utf-8")
            partial.replace(folder / RECEIPT)
        finally:
            partial.unlink(missing_ok=True)
    else:
        (folder / RECEIPT).unlink(missing_ok=True)


def _receipt(folder: Path) -> Receipt | None:
    with contextlib.suppress(*_DAMAGE):
        receipt = Receipt.model_validate_json(_read(folder / RECEIPT))
        places = [Path(name) for name, _ in receipt.files]
        if not any(place.is_absolute() or ".." in place.parts for place in places):
            return receipt
    return None


def _listed_in(manifest: bytes) -> set[Written]:
    return set(Manifest.model_validate_json(manifest).files.items())


def _is_laid_out_by_us(manifest: bytes) -> bool:
    fields = pydantic_core.from_json(manifest)
    has_our_fields = fields.keys() <= Manifest.model_fields.keys()
    return has_our_fields and pydantic_core.to_json(fields, indent=1) == manifest


def _manifest_in(bundle: Path) -> bytes:
    """It raises for any other archive, and for a bundle that has been packed again."""
    _size(bundle)
    manifest = b""
    with gzip.open(bundle) as stream, tarfile.TarFile(fileobj=stream) as archive:
        for member in archive:
            if not member.isfile() or (stream.mtime, member.mtime) != (0, BUNDLED_AT):
                raise ValueError
            if member.name == MANIFEST and (file := archive.extractfile(member)):
                manifest = file.read(_LARGEST_DOCUMENT)
        if stream.read(2 * tarfile.RECORDSIZE).strip(b"\0"):  # That checks its CRC too.
            raise ValueError
    return manifest


def _read(path: Path) -> bytes:
    if _size(path) > _LARGEST_DOCUMENT:
        raise ValueError
    return path.read_bytes()


def _size(path: Path) -> int:
    """We write no links, folders or pipes."""
    if not stat.S_ISREG((status := path.lstat()).st_mode):
        raise OSError(f"{path} is no plain file.")
    return status.st_size
