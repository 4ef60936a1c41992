"""Reads calibration files, one at a time, into the form that they are stored in."""

import hashlib
import shutil
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tunery.arrays import Array, describe_arrays, describe_npz, read_npz, write_npz
from tunery.client.calibration_files import names_a_set, no_sets
from tunery.constants import FEWEST_CALIBRATION_INPUTS
from tunery.documents import Calibration, TensorSpec
from tunery.errors import InputError
from tunery_common.keys import json_digest
from tunery_common.limits import Limits
from tunery_formats.archives import checked_npz_size, unpacked
from tunery_formats.calibration.stored import (
    INDEX_FILE,
    SETS_FILE,
    Entry,
    calibration_id,
    read_index,
)
from tunery_formats.sniffing import ZIP_STARTS, describe_placeholder, start_of
from tunery_formats.uploads import Upload


def read_calibration(uploads: list[Upload], folder: Path, limits: Limits) -> Calibration:
    files, size = _set_files(uploads, folder, limits), 0
    for file in files:
        size += checked_npz_size(file, limits)
        limits.check("unpacked_bytes", size, "The calibration data is too large unpacked")
    digests, names, plain = set[str](), Counter[str](), folder / "set.npz"
    with (
        zipfile.ZipFile(folder / SETS_FILE, "w") as sets,
        (folder / INDEX_FILE).open("wb") as index,
    ):
        for file in files:
            arrays = _checked_arrays(file)
            if (digest := _digest(arrays)) in digests:  # It could be both chosen on and held out.
                continue
            digests.add(digest)
            names[file.name] += 1
            name = file.name + f" ({names[file.name]})" * (names[file.name] > 1)
            entry = Entry(name=name, digest=digest, arrays=describe_arrays(arrays))
            write_npz(plain, arrays)
            # `sets.write` would add the time, and the same sets would then be stored twice.
            with plain.open("rb") as saved, sets.open(entry.member, "w", force_zip64=True) as copy:
                shutil.copyfileobj(saved, copy)
            index.write(entry.model_dump_json().encode() + b"\n")
    plain.unlink()
    if len(digests) < FEWEST_CALIBRATION_INPUTS:
        raise _too_few(len(digests), len(files))
    return Calibration(
        id=calibration_id(digests),
        sets=len(digests),
        duplicates=len(files) - len(digests),
        inputs=_common_specs(read_index(folder / INDEX_FILE)),
    )


def _set_files(uploads: list[Upload], folder: Path, limits: Limits) -> list[Upload]:
    # An .npz is a zip file too, and is not to be unpacked.
    loose = [upload for upload in uploads if names_a_set(upload.name)]
    others = unpacked([each for each in uploads if not names_a_set(each.name)], folder, limits)
    if not (files := loose + [file for file in others if names_a_set(file.name)]):
        raise no_sets("the calibration data", [file.name for file in others])
    return sorted(files, key=lambda file: file.name)


def _checked_arrays(file: Upload) -> dict[str, Array]:
    """By sorted names, and in C's order."""
    label = f"Calibration file {file.name!r}"
    if not zipfile.is_zipfile(file.path):
        is_cut_off = start_of(file.path).startswith(ZIP_STARTS)
        if what := "cut off. Copy it again" if is_cut_off else describe_placeholder(file.path):
            raise InputError("invalid_arrays", f"{label} is {what}.")
    describe_npz(file.path, label)  # It refuses a false size before memory is taken for it.
    arrays = {n: np.asarray(a, order="C") for n, a in sorted(read_npz(file.path, label).items())}
    for name, array in arrays.items():
        # Minus infinity is left alone: an additive mask holds it.
        if array.dtype.kind == "f" and array.size and not (largest := array.max()) < np.inf:
            raise InputError(
                "invalid_calibration",
                f"{label} holds {'NaN' if np.isnan(largest) else 'infinity'} in {name!r}. "
                "Correct that file, or leave it out.",
            )
    return arrays


def _digest(arrays: Mapping[str, Array]) -> str:
    return json_digest(
        {
            name: [array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
            for name, array in arrays.items()
        }
    )


def _common_specs(entries: Iterable[Entry]) -> list[TensorSpec]:
    """Each name, with its commonest type, and the sizes that all sets agree on."""
    dtypes, shapes = defaultdict[str, Counter[str]](Counter), dict[str, list[object] | None]()
    for array in (array for entry in entries for array in entry.arrays):
        dtypes[array.name][array.dtype] += 1
        known = shapes.setdefault(array.name, list(array.shape))
        if known is None or len(known) != len(array.shape):
            shapes[array.name] = None
        else:
            known[:] = (a if a == b else None for a, b in zip(known, array.shape, strict=True))
    return [
        TensorSpec.model_validate(
            {"name": name, "dtype": dtypes[name].most_common(1)[0][0], "shape": shape}
        )
        for name, shape in sorted(shapes.items())
    ]


def _too_few(distinct: int, files: int) -> InputError:
    repeats = f" in its {files} files, since equal files count once" * (files > distinct)
    return InputError(
        "invalid_calibration",
        f"The calibration data has too few inputs: {distinct} distinct set{'s' * (distinct > 1)}"
        f"{repeats}. It needs at least {FEWEST_CALIBRATION_INPUTS}, each in an .npz file of its "
        "own, because some are held out to measure the error.",
    )
