"""From a dropped model to its job."""

import re
import uuid
from collections.abc import Mapping
from typing import Any, get_args

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tunery.constants import (
    DEFAULT_MAX_ERROR,
    FEWEST_CALIBRATION_INPUTS,
    HOST,
    Precision,
)
from tunery.documents import JobPageRequest, JobRequest, Model
from tunery.errors import InputError, ShapeRequiredError, validated
from tunery_api.context import dispatcher, project, store
from tunery_api.ingestion import ingest_calibration, ingest_model_and_arrays
from tunery_api.multipart import Parts, received_form, takes_files
from tunery_api.pages import csrf
from tunery_api.pages.base import blueprint
from tunery_api.pages.calibration import (
    CALIBRATION_FILES,
    CALIBRATION_ID,
    offered_calibrations,
    precision_fields,
)
from tunery_api.pages.releases import release_fields
from tunery_api.pages.samples import FormSamples
from tunery_api.problems import StatusError
from tunery_api.submission import submit
from tunery_api.targets import list_targets
from tunery_common import quantities
from tunery_common.keys import json_digest
from tunery_storage.uploads import SAMPLE_INPUTS

_RECENT_JOBS = 5


@blueprint.get("/")
def home(error: str | None = None) -> str:
    recent = store().jobs.page(project(), JobPageRequest(limit=_RECENT_JOBS))
    return render_template("home.html", jobs=recent.jobs, error=error)


@blueprint.post("/models")
@takes_files
def upload_model() -> ResponseReturnValue:
    form, parts = received_form()
    csrf.check_fields(form)
    try:
        if not parts:
            raise InputError("invalid_request", "Choose the model's files first.")
        model, arrays = ingest_model_and_arrays(parts)
    except InputError as error:
        return home(error.message), 422
    samples = FormSamples()
    try:
        samples.take({}, {SAMPLE_INPUTS: arrays} if arrays else {})
    except InputError as error:  # The model is stored, and need not be sent again.
        return _model_page(model, {}, samples, error.message), 422
    place: dict[str, Any] = {"model_id": model.id, **samples.fields}
    if model.names[1:]:
        place["model_name"] = model.names[0]
    return redirect(url_for(".show_model", **place), 303)


@blueprint.get("/models/<model_id>")
def show_model(model_id: str) -> str:
    model, samples = store().models.get(project(), model_id).document, FormSamples()
    try:
        samples.look_up(request.args)
    except InputError as error:
        return _model_page(model, {}, samples, error.message)
    return _model_page(model, {}, samples)


def _name(model: Model, fields: Mapping[str, str]) -> str | None:
    """The page and its form carry it, since a colleague may upload the same bytes under another."""
    asked = fields.get("model_name")
    return asked if asked in model.names else model.last_name


def _model_page(
    model: Model, form: Mapping[str, str], samples: FormSamples, error: str = ""
) -> str:
    defaults = {"target": HOST, "key": uuid.uuid4().hex}
    return render_template(
        "model.html",
        model=model,
        name=_name(model, form or request.args),
        samples=samples,
        targets=list_targets(
            dispatcher().worker_statuses(), store().settings.targets, surveying=False
        ),
        precisions=get_args(Precision),
        calibrations=offered_calibrations(model, form),
        default_max_error=DEFAULT_MAX_ERROR,
        fewest_inputs=FEWEST_CALIBRATION_INPUTS,
        form=form or defaults,
        error=error,
    )


@blueprint.post("/models/<model_id>/jobs")
@takes_files
def create_job(model_id: str) -> ResponseReturnValue:
    model, samples = store().models.get(project(), model_id).document, FormSamples()
    form, parts = received_form()
    csrf.check_fields(form)
    try:
        _take_files(form, parts, samples)  # First, so that they outlast any other field's error.
        wanted = _request(model, form)
        wanted.samples = samples.for_job()
        # So that a double click makes one job.
        key = json_digest([form.get("key") or uuid.uuid4().hex, wanted.model_dump(mode="json")])
        job = submit(wanted, key)
    except ShapeRequiredError as error:
        message = f"{error.cause} Fill in the shapes below, or fix them with sample inputs."
        return _model_page(model, form, samples, message), 422
    except InputError as error:
        return _model_page(model, form, samples, error.message), 422
    except StatusError as error:  # The queue is full.
        return _model_page(model, form, samples, error.message), error.status
    return redirect(url_for(".show_job", job_id=job.id), 303)


def _take_files(form: dict[str, str], parts: Parts, samples: FormSamples) -> None:
    """Sound calibration data outlasts an error in the samples, and they outlast one in it."""
    try:
        if files := parts.pop(CALIBRATION_FILES, None):
            form.pop(CALIBRATION_ID, None)  # If they are refused, no other takes their place.
            form[CALIBRATION_ID] = ingest_calibration(files).id
    finally:
        samples.take(form, parts)


def _request(model: Model, form: Mapping[str, str]) -> JobRequest:
    def by_input(prefix: str) -> dict[str, str]:
        """Fields are numbered, since a tensor's name may hold anything."""
        texts = {spec.name: form.get(f"{prefix}{n}", "") for n, spec in enumerate(model.inputs)}
        return {name: text.strip() for name, text in texts.items() if text.strip()}

    budget, threads = (form.get(name, "").strip() for name in ("budget", "threads"))
    try:
        shapes = {
            name: list(filter(str.strip, re.split("[;\uff1b]", text))) or [text]
            for name, text in by_input("shape").items()
        }
        fields: dict[str, Any] = {"shapes": quantities.shape_sets(shapes)}
        fields["threads"] = quantities.count(threads) if threads else None
        tuning = {"budget_s": quantities.seconds(budget)} if budget else {}
    except ValueError as error:
        raise InputError("invalid_request", f"{error}.") from error
    fields |= {"target": form.get("target") or HOST, **precision_fields(form)}
    fields |= {"dtypes": by_input("dtype"), "tuning": tuning, **release_fields(form)}
    fields |= {name: name in form for name in ("force", "open")}
    return validated(JobRequest, {"model": model.id, "model_name": _name(model, form), **fields})
