"""Moves an artifact into its folder, in one step where possible, and over no file of the user's."""

import contextlib
import ctypes
import os
import platform
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from tunery.digests import FileDigest
from tunery.documents.manifest import ARTIFACTS, MANIFEST, NARROWED, NARROWED_DATA
from tunery.errors import ConflictError, some, writing_to
from tunery.ownership import RECEIPT, Written, in_the_way, own_files, vouched_for, write_receipt
from tunery.scratch import scratch_folder, sweep

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MOST_LOOKS = 5
# Each machine sweeps only its own: on a network's disk, it cannot see another's locks.
_STAGING = f".tunery-{zlib.crc32(os.fsencode(platform.node())):08x}-"


def check_output_folder(
    directory: Path, names: Collection[str] = ARTIFACTS, coming: Collection[Written] = ()
) -> None:
    """Refuse before the work what `staged` would refuse after it. This creates nothing."""
    with writing_to(directory):
        tempfile.TemporaryFile(dir=nearest_folder(directory)).close()
        _replaceable(directory, names, coming)


def nearest_folder(directory: Path) -> Path:
    """Itself, or the one that it would be made in."""
    return next(path for path in (directory, *directory.absolute().parents) if path.exists())


def check_job_folder(directory: Path, model: Collection[Path], may_narrow: bool) -> None:
    """The same, for the files that a job on this `model` can have."""
    spared = () if may_narrow else (NARROWED, NARROWED_DATA)
    check_output_folder(directory, [name for name in ARTIFACTS if name not in spared])
    earlier = directory / NARROWED
    is_source = earlier.resolve() in (file.resolve() for file in model)
    if is_source and NARROWED in dict(own_files(directory, [NARROWED])):
        raise ConflictError(
            "file_in_the_way",
            f"{earlier} is the model to compile, and would go with the artifact that it belongs "
            "to. Choose another folder. Nothing was changed.",
        )


@contextlib.contextmanager
def staged(
    directory: Path, is_whole: bool = True, *, last: str = MANIFEST, is_only_copy: bool = False
) -> Iterator[Path]:
    """A folder to fill. Its files reach `directory` if the block ends well, and else nothing does.

    Whole, they leave none of our earlier ones, such as a bundle that the new artifact lacks.
    `last` is the file by which readers tell a mixture. An only copy outlasts a file in its way.
    """
    folder = directory.resolve()
    with contextlib.ExitStack() as stack:
        with writing_to(directory):
            folder.parent.mkdir(parents=True, exist_ok=True)
            for place in (folder.parent, folder):
                with contextlib.suppress(OSError):  # A parent need not be readable.
                    sweep(place, _STAGING)
            is_replaced = not folder.exists() or (is_whole and _can_be_swapped(folder, ARTIFACTS))
            place = folder.parent if is_replaced else folder
            staging = stack.enter_context(scratch_folder(place, _STAGING, mode=0o777))
        yield staging
        with writing_to(directory):
            files = (path for path in staging.rglob("*") if path.is_file())
            new = {(path.relative_to(staging).as_posix(), FileDigest.of(path)) for path in files}
            try:
                old = _replaceable(directory, sorted(dict(new)), new)
            except ConflictError as error:
                if not is_only_copy:
                    raise
                kept = staging.rename(staging.with_name(f"tunery-{uuid.uuid4().hex[:12]}"))
                raise ConflictError(error.code, f"{error} The new files are in {kept}.") from None
            if not (is_replaced and _replace(folder, staging, new, old)):
                _merge(staging, folder, new, old, is_whole, last)


def _replaceable(folder: Path, names: Collection[str], coming: Collection[Written]) -> set[Written]:
    """Our files in the folder. It raises if any other has one of `names`."""
    looked_at = {*ARTIFACTS, *names}
    for _ in range(_MOST_LOOKS):  # Reading them takes long enough for one to be replaced.
        before = _stamps(folder, looked_at)
        own = own_files(folder, looked_at, coming)
        theirs = in_the_way(folder, names, own)
        if _stamps(folder, looked_at) == before:
            break
    if theirs:
        them, have = ("them", "they have") if theirs[1:] else ("it", "it has")
        raise ConflictError(
            "file_in_the_way",
            f"{some([str(folder / name) for name in theirs], most=len(ARTIFACTS))} would be "
            f"overwritten, but Tunery did not write {them}, or {have} changed since. "
            f"Move {them} away, or choose another folder. Nothing was changed.",
        )
    return own


def _stamps(folder: Path, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    stamps: dict[str, tuple[int, ...]] = {}
    for name in names:
        with contextlib.suppress(OSError):
            status = (folder / name).lstat()
            stamps[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


def _can_be_swapped(folder: Path, own: Collection[str]) -> bool:
    """Not one with files of the user's own, nor one that a mount or this process holds on to."""
    return (
        set(os.listdir(folder)) <= {*own, RECEIPT}  # noqa: PTH208
        and folder != Path.cwd()
        and os.access(folder.parent, os.W_OK)
        and not os.path.ismount(folder)
    )


def _replace(folder: Path, staging: Path, new: set[Written], old: set[Written]) -> bool:
    write_receipt(staging, new - vouched_for(staging))
    if not folder.exists():
        with contextlib.suppress(OSError):  # Another process has just made it.
            staging.rename(folder)
            return True
    if sys.platform != "linux" or not _can_be_swapped(folder, dict(old)):
        return False
    before, after = folder.stat(), staging.stat()
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange is None or (before.st_uid, before.st_gid) != (after.st_uid, after.st_gid):
        return False
    shutil.copymode(folder, staging)
    return exchange(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0


def _merge(
    staging: Path, folder: Path, new: set[Written], old: set[Written], is_whole: bool, last: str
) -> None:
    """File by file, with `last` last, so that readers refuse whatever lies there in between."""
    names = dict(new)
    others = {(name, digest) for name, digest in old if name not in names}
    stale = {(name, digest) for name, digest in others if is_whole and name in ARTIFACTS}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    write_receipt(folder, old | new)  # A mixture that a kill leaves is still ours.
    for name, _ in stale:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == last):
        shutil.move(staging / name, folder / name)
    write_receipt(folder, (new | (others - stale)) - vouched_for(folder))
