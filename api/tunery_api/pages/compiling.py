"""From a dropped model to its job, and from a job to the next."""

import time
import uuid
from typing import Any, get_args
from urllib.parse import urlencode

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tunery.constants import DEFAULT_MAX_ERROR, FEWEST_CALIBRATION_INPUTS, HOST, Precision
from tunery.documents import JobPageRequest, JobRequest, Model
from tunery.errors import InputError
from tunery_api.access import needs
from tunery_api.context import dispatcher, project, store
from tunery_api.ingestion import ingest_model_and_arrays
from tunery_api.multipart import received_form, takes_files
from tunery_api.pages import csrf
from tunery_api.pages.base import blueprint
from tunery_api.pages.calibration import (
    CALIBRATION_FILES,
    chosen_calibration,
    offered_calibrations,
    take_calibration,
)
from tunery_api.pages.forms import WHOLE_FORM, Form
from tunery_api.pages.job_form import carried_boxes, form_of, read_request, refuse_request
from tunery_api.pages.samples import FormSamples
from tunery_api.pages.shapes import numbered_inputs
from tunery_api.problems import StatusError
from tunery_api.submission import submit
from tunery_api.targets import list_targets, targets_without_devices
from tunery_api.waiting import with_waiting
from tunery_common.keys import json_digest
from tunery_storage.job_rows import JobRow
from tunery_storage.uploads import SAMPLE_INPUTS

_RECENT_JOBS = 5
_DOUBLE_CLICK_S = 2
_LONGEST_ADDRESS = 3000  # Servers and proxies refuse URLs from 4 KB on.


@blueprint.get("/")
def home(form: Form | None = None) -> str:
    recent = store().jobs.page(project(), JobPageRequest(limit=_RECENT_JOBS))
    return render_template(
        "home.html",
        jobs=with_waiting(recent.jobs),
        form=form or Form(),
        most_bytes=store().settings.limits.upload_bytes,
    )


@blueprint.post("/models")
@takes_files
def upload_model() -> ResponseReturnValue:
    form, samples = Form(), FormSamples()
    try:
        fields, parts = received_form()
        csrf.check_fields(fields)
        if not parts:
            raise InputError("invalid_request", "Choose the model's files first.")
        model, arrays = ingest_model_and_arrays(parts)
        samples.take(form, {SAMPLE_INPUTS: arrays} if arrays else {})
    except (InputError, StatusError) as error:
        form.refuse("files", error.message)
        return home(form), error.status if isinstance(error, StatusError) else 422
    if form.errors:  # The model is stored, and need not be sent again.
        form.values["model_name"] = model.last_name or ""
        return _model_page(model, form, samples), 422
    place: dict[str, Any] = {"model_id": model.id, **samples.fields}
    if model.names[1:]:
        place["model_name"] = model.names[0]
    return redirect(url_for(".show_model", **place), 303)


@blueprint.get("/models/<model_id>")
def show_model(model_id: str) -> str:
    """The query fills the form in."""
    model, form = store().models.get(project(), model_id).document, Form(request.args)
    if form.values.get("model_name") not in model.names:
        form.values.pop("model_name", None)
    return _model_page(model, form, FormSamples.of(form))


@blueprint.get("/jobs/<job_id>/again")
@needs("write")
def compile_again(job_id: str) -> str:
    job = store().jobs.get(project(), job_id)
    model = store().models.get(project(), job.request.model).document
    form = form_of(model, job)
    return _model_page(model, form, FormSamples.of(form), earlier=job.id)


@blueprint.post("/models/<model_id>/jobs")
@takes_files
def create_job(model_id: str) -> ResponseReturnValue:
    model = store().models.get(project(), model_id).document
    form, samples, status = Form(), FormSamples(), 422
    try:
        form.values, parts = received_form()
        csrf.check_fields(form.values)
        # Files are stored first, so that they outlast any other field's error.
        if files := parts.pop(CALIBRATION_FILES, None):
            take_calibration(form, files)
        samples.take(form, parts)
        if wanted := read_request(model, form, samples):
            job = _submit_once(wanted, form.text("key") or uuid.uuid4().hex)
            return redirect(url_for(".show_job", job_id=job.id), 303)
    except InputError as error:
        refuse_request(model, form, error)
    except StatusError as error:
        form.refuse(WHOLE_FORM, error.message)
        samples, status = samples if samples.names else FormSamples.of(form), error.status
    return _model_page(model, form, samples), status


def _submit_once(wanted: JobRequest, form_key: str) -> JobRow:
    """A double click makes one job. A form that Back has restored makes another once that ends."""
    key, now = json_digest([form_key, wanted.model_dump(mode="json")]), time.time()
    while True:
        job = submit(wanted, key)
        is_fresh = (job.finished_at or now) > now - _DOUBLE_CLICK_S
        if is_fresh and job.state not in ("failed", "cancelled"):
            return job
        key = json_digest([key, job.id])


def _model_page(model: Model, form: Form, samples: FormSamples, earlier: str | None = None) -> str:
    # The form carries the name, since a colleague may upload the same bytes under another.
    form.values["model_name"] = form.values.get("model_name") or model.last_name or ""
    form.values.setdefault("target", HOST)
    overview = store().models.overview(project(), model.id, _RECENT_JOBS)
    named = store().settings.targets
    return render_template(
        "model.html",
        model=model,
        overview=overview,
        jobs=with_waiting(overview.jobs),
        form=form,
        key=uuid.uuid4().hex,
        address=_address(model, form, samples),
        earlier=earlier,
        inputs=numbered_inputs(model),
        samples=samples,
        carried=carried_boxes(form),
        targets=list_targets(dispatcher().worker_statuses(), named, surveying=False),
        without_devices=targets_without_devices(named),
        precisions=get_args(Precision),
        calibrations=offered_calibrations(model, chosen_calibration(form)),
        default_max_error=DEFAULT_MAX_ERROR,
        fewest_inputs=FEWEST_CALIBRATION_INPUTS,
        most_bytes=store().settings.limits.upload_bytes,
    )


def _address(model: Model, form: Form, samples: FormSamples) -> str:
    """Of the form as it is, for Back and Reload to fetch in place of sending it again."""
    spent = ("csrf", "key", "remove_", "samples", "inputs_", "outputs_")
    kept = {f: text for f, text in form.values.items() if text and not f.startswith(spent)}
    bare = url_for(".show_model", model_id=model.id)
    address = f"{bare}?{urlencode(kept | samples.fields)}"
    return address if len(address) <= _LONGEST_ADDRESS else bare
