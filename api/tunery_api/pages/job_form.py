"""From a job's form to its request, and from an earlier job back to the form."""

import json
from typing import Any

from pydantic import ValidationError

from tunery.constants import HOST, MOST_THREADS
from tunery.documents import JobGates, JobRequest, Model, TuningOptions
from tunery.documents.releases import check_release_name
from tunery.documents.uploads import LONGEST_NAME
from tunery.errors import InputError, ShapeRequiredError
from tunery_api.pages.calibration import CALIBRATION_FILES, CALIBRATION_ID, precision_fields
from tunery_api.pages.forms import WHOLE_FORM, Form
from tunery_api.pages.request_words import chosen_tuning, describe_option
from tunery_api.pages.samples import FormSamples, sample_values
from tunery_api.pages.shapes import (
    DTYPE,
    SHAPE,
    field_names,
    input_values,
    read_dtypes,
    read_shapes,
)
from tunery_common import quantities
from tunery_common.field_errors import FieldError
from tunery_storage.job_rows import JobRow
from tunery_storage.uploads import SAMPLE_INPUTS

# An earlier job's options that the form has no field for. Each is a ticked box with its value.
_CARRIED, _PIN = "carried", "pin"
_CARRIED_OPTIONS = [_PIN, *(name for name in TuningOptions.model_fields if name != "budget_s")]

_GATES = {
    "max_latency_ms": ("The highest latency", quantities.milliseconds),
    "min_speedup": ("The lowest speed-up", quantities.ratio),
}
_FIELDS_BY_CODE = {
    "unknown_target": "target",
    "ambiguous_target": "target",
    "invalid_calibration": CALIBRATION_FILES,
    "calibration_not_found": CALIBRATION_FILES,
    "invalid_samples": SAMPLE_INPUTS,
    "samples_not_found": SAMPLE_INPUTS,
    "unknown_tuner": _CARRIED,
    "pin_not_found": _CARRIED,
}


def read_request(model: Model, form: Form, samples: FormSamples) -> JobRequest | None:
    """None if any field has an error."""
    carried = _carried(form)
    has_samples = bool(samples.names) or SAMPLE_INPUTS in form.errors
    fields = {
        "model": model.id,
        "model_name": form.text("model_name")[:LONGEST_NAME] or None,
        "target": form.text("target") or HOST,
        "shapes": read_shapes(model, form, has_samples),
        "dtypes": read_dtypes(model, form),
        "threads": form.read("threads", _threads),
        "samples": samples.for_job(form),
        "force": "force" in form,
        "open": "open" in form,
        "pin": carried.pop(_PIN, None),
        "tuning": carried | {"budget_s": form.read("budget", _budget)},
        "release": form.read("release", check_release_name),
        "gates": _gates(form),
        **precision_fields(form),
    }
    if fields["pin"] and (fields["force"] or fields["calibration"]):
        message = "A job with pinned records cannot tune or choose precisions. Untick the records."
        form.refuse(_CARRIED, message)
    try:
        return None if form.errors else JobRequest.model_validate(fields)
    except ValidationError:  # Every other field has been checked.
        form.refuse(_CARRIED, "The earlier job's options cannot be used. Untick them.")
        return None


def refuse_request(model: Model, form: Form, error: InputError) -> None:
    """Put the error beside the field that it is about."""
    shapes = field_names(model, SHAPE)
    match error:
        case ShapeRequiredError(args=(cause, name, _)):
            advice = "Give whole numbers here, or fix the sizes with sample inputs."
            form.refuse(shapes.get(name, WHOLE_FORM), f"{cause} {advice}")
        case FieldError(path=("shapes", name)):
            form.refuse(shapes.get(name, WHOLE_FORM), error.message)
        case FieldError(path=("dtypes", name)):
            form.refuse(field_names(model, DTYPE).get(name, WHOLE_FORM), error.message)
        case FieldError(path=("samples", role)):
            form.refuse(role, error.message)
        case FieldError(path=("tuning", option)):
            form.refuse("budget" if option == "budget_s" else _CARRIED, error.message)
        case FieldError(path=("threads" | "precision" as field,)):
            form.refuse(field, error.message)
        case _:
            form.refuse(_FIELDS_BY_CODE.get(error.code, WHOLE_FORM), error.message)


def form_of(model: Model, job: JobRow) -> Form:
    """Sent as it is, it asks for what the job asked for."""
    wanted, gates = job.request, job.request.gates or JobGates()
    carried = chosen_tuning(job) | ({_PIN: wanted.pin} if wanted.pin else {})
    values = {
        "model_name": job.model_name,
        "target": wanted.target,
        "threads": _number(wanted.threads),
        "budget": _number(wanted.tuning.budget_s, "s"),
        "precision": wanted.precision,
        CALIBRATION_ID: wanted.calibration,
        "max_error": _number(wanted.max_error),
        "keep_float32": "\n".join(wanted.keep_float32),
        "release": wanted.release,
        "max_latency_ms": _number(gates.max_latency_ms, "ms"),
        "min_speedup": _number(gates.min_speedup),
        "require_verified": "on" * gates.require_verified,
        "force": "on" * wanted.force,
        "open": "on" * wanted.open,
        **{f"{_CARRIED}_{name}": json.dumps(value) for name, value in carried.items()},
        **input_values(model, job),
        **sample_values(job),
    }
    return Form({field: text for field, text in values.items() if text})


def carried_boxes(form: Form) -> dict[str, str]:
    """Each field's label."""
    options = _carried(form).items()
    return {f"{_CARRIED}_{name}": describe_option(name, value) for name, value in options}


def _carried(form: Form) -> dict[str, Any]:
    options = {}
    for name in (name for name in _CARRIED_OPTIONS if f"{_CARRIED}_{name}" in form):
        try:
            options[name] = json.loads(form.text(f"{_CARRIED}_{name}")[:1000])
        except (ValueError, RecursionError):
            form.refuse(
                WHOLE_FORM, "One of the earlier job's options was damaged, and is left out."
            )
    return options


def _threads(text: str) -> int:
    if not 1 <= (threads := quantities.count(text)) <= MOST_THREADS:
        raise ValueError(f"Give from 1 to {MOST_THREADS:,} threads, or leave this empty")
    return threads


def _budget(text: str) -> float | None:
    try:
        return TuningOptions(budget_s=quantities.seconds(text)).budget_s
    except ValidationError:
        raise ValueError("That is longer than any job may tune. Give a shorter time") from None


def _gates(form: Form) -> JobGates:
    limits: dict[str, Any] = {"require_verified": "require_verified" in form}
    for field, (label, read) in _GATES.items():
        if limit := form.read(field, read):
            limits[field] = limit
        elif limit == 0:
            form.refuse(field, f"{label} must be above 0.")
    return JobGates(**limits)


def _number(number: float | None, unit: str = "") -> str:
    return "" if number is None else f"{number!r}".removesuffix(".0") + unit
