"""Checks that a job can run every set of its calibration data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunery.documents import FixedTensor, InputTensor
from tunery.errors import InputError, some
from tunery_common.shape_sets import ShapeSet
from tunery_formats.calibration.stored import read_index


def check_fit(index: Path, shape_sets: Sequence[Sequence[InputTensor]]) -> None:
    dtypes = {spec.name: spec.dtype for spec in shape_sets[0]}
    shapes = list(map(ShapeSet, shape_sets))
    misfits = (
        (entry.name, problem)
        for entry in read_index(index)
        if (problem := _misfit(entry.arrays, dtypes, shapes))
    )
    if first := next(misfits, None):
        others = [name for name, _ in misfits]
        more = f" Other files that do not fit: {some(others, most=3)}." * bool(others)
        raise InputError("invalid_calibration", f"Calibration file {first[0]!r} {first[1]}{more}")


def _misfit(
    arrays: list[FixedTensor], dtypes: dict[str, str], shapes: list[ShapeSet]
) -> str | None:
    names = [array.name for array in arrays]
    missing, extra = [n for n in dtypes if n not in names], [n for n in names if n not in dtypes]
    if missing or extra:
        faults = [f"lacks {some(missing)}"] * bool(missing)
        faults += [f"has {some(extra)}, which the model does not take"] * bool(extra)
        return (
            f"{', and '.join(faults)}. Save one array under the name of each of the model's inputs."
        )
    for array in arrays:
        if array.dtype != dtypes[array.name]:
            return (
                f"has {array.name!r} as {array.dtype}, but the model's is {dtypes[array.name]}. "
                "Convert it before saving."
            )
    stand_ins = {a.name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in arrays}
    if not all(problems := [each.misfit(stand_ins) for each in shapes]):
        return None
    which = "any of the job's sets of shapes. In the first:" if shapes[1:] else "the job's shapes."
    return f"does not fit {which} {problems[0]}"
