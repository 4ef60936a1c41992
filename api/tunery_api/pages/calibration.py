"""The fields of a job's form that trade accuracy for speed."""

from collections.abc import Mapping
from typing import Any

from tunery.documents import Calibration, Model, PageRequest
from tunery.documents.precision_options import OptionNames, check_precision_options
from tunery.errors import InputError
from tunery_api.context import project, store
from tunery_common import quantities

CALIBRATION_FILES, CALIBRATION_ID = "calibration", "calibration_id"

_LABELS = OptionNames(
    precision="the precision",
    calibration="calibration data",
    max_error="the error limit",
    keep_float32="the layers to keep in float32",
)


def offered_calibrations(model: Model, form: Mapping[str, str]) -> list[Calibration]:
    """The project's recent ones with this model's inputs, and any that the form has chosen."""
    names = {spec.name for spec in model.inputs}
    recent, _ = store().calibrations.page(project(), PageRequest())
    offered = [each for each in recent if {spec.name for spec in each.inputs} == names]
    if (chosen := _chosen(form)) and chosen not in offered:
        offered.insert(0, chosen)
    return offered


def precision_fields(form: Mapping[str, str]) -> dict[str, Any]:
    """Those of a `JobRequest`."""
    chosen, limit = _chosen(form), form.get("max_error", "").strip()
    if form.get(CALIBRATION_ID) and chosen is None:
        message = "The service no longer has that calibration data. Choose its files again."
        raise InputError("calibration_not_found", message)
    try:
        fields = {
            "precision": form.get("precision") or "float32",
            "calibration": chosen.id if chosen else None,
            "max_error": quantities.share(limit) if limit else None,
            "keep_float32": [
                *filter(None, map(str.strip, form.get("keep_float32", "").split("\n")))
            ],
        }
    except ValueError as error:
        raise InputError("invalid_request", f"{error}.") from error
    check_precision_options(fields, _LABELS)
    return fields


def _chosen(form: Mapping[str, str]) -> Calibration | None:
    upload_id = form.get(CALIBRATION_ID, "")
    stored = store().calibrations.find(project(), upload_id) if upload_id.isalnum() else None
    return stored.document if stored else None
