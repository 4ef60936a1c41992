"""Calibration data of this machine's own, read and checked as the service would."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tunery.client.calibration_files import calibration_files
from tunery.documents import InputTensor
from tunery_common.limits import Limits
from tunery_formats.calibration.fitting import check_fit
from tunery_formats.calibration.stored import INDEX_FILE, unpack_sets
from tunery_formats.uploads import Upload, inspect_calibration


def load_calibration(
    place: Path, shape_sets: Sequence[Sequence[InputTensor]], scratch: Path
) -> Mapping[str, Path]:
    """The distinct sets of a folder or an archive, as plain .npz files in the folder `scratch`."""
    uploads = [Upload(name=name, path=path.absolute()) for name, path in calibration_files(place)]
    inspect_calibration(uploads, scratch.absolute(), Limits())
    check_fit(scratch / INDEX_FILE, shape_sets)
    return unpack_sets(scratch)
