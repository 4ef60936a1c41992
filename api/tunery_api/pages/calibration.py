"""The fields of a job's form that trade accuracy for speed."""

from typing import Any, get_args

from tunery.constants import SEARCHED_PRECISIONS, Precision
from tunery.documents import Calibration, Model, PageRequest
from tunery.documents.precision_options import OptionNames, precision_problem
from tunery_api.context import project, store
from tunery_api.ingestion import ingest_calibration
from tunery_api.pages.forms import Form
from tunery_common import quantities
from tunery_formats.uploads import Upload

CALIBRATION_FILES, CALIBRATION_ID = "calibration", "calibration_id"

_LABELS = OptionNames(
    precision="the precision",
    calibration="calibration data",
    max_error="the error limit",
    keep_float32="the layers to keep in float32",
)


def offered_calibrations(model: Model, chosen: Calibration | None) -> list[Calibration]:
    """The project's recent ones with this model's inputs, and any that the form has chosen."""
    names = {spec.name for spec in model.inputs}
    recent, _ = store().calibrations.page(project(), PageRequest())
    offered = [each for each in recent if {spec.name for spec in each.inputs} == names]
    return [chosen, *offered] if chosen and chosen not in offered else offered


def take_calibration(form: Form, files: list[Upload]) -> None:
    form.values.pop(CALIBRATION_ID, None)  # If they are refused, no other takes their place.
    with form.checking(CALIBRATION_FILES):
        form.values[CALIBRATION_ID] = ingest_calibration(files).id


def chosen_calibration(form: Form) -> Calibration | None:
    upload_id = form.text(CALIBRATION_ID)
    stored = store().calibrations.find(project(), upload_id) if upload_id.isalnum() else None
    if upload_id and stored is None:
        message = "The service no longer has that calibration data. Choose its files again."
        form.refuse(CALIBRATION_FILES, message)
    return stored.document if stored else None


def precision_fields(form: Form) -> dict[str, Any]:
    """Those of a `JobRequest`."""
    precision, chosen = form.text("precision") or "float32", chosen_calibration(form)
    if precision not in get_args(Precision):
        form.refuse("precision", "Choose one of the precisions in the list.")
    options = {
        CALIBRATION_FILES: chosen.id if chosen else None,
        "max_error": form.read("max_error", quantities.share),
        "keep_float32": [*filter(None, map(str.strip, form.text("keep_float32").split("\n")))],
    }
    # Each is checked beside others that are right, so that its own field gets its error.
    right = {
        "precision": precision,
        "calibration": "" if precision in SEARCHED_PRECISIONS else None,
    }
    for field, value in options.items():
        if problem := precision_problem(right | {field: value}, _LABELS):
            form.refuse(field, problem)
    return {"precision": precision, **options}
