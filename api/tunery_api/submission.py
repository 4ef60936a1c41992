"""From a request to a stored job, for the API and the pages alike."""

import numpy as np
from flask import g, request
from structlog.contextvars import bind_contextvars

from tunery.constants import TuningDefaults
from tunery.digests import FileDigest
from tunery.documents import (
    Calibration,
    InputTensor,
    JobRequest,
    Model,
    Request,
    check_idempotency_key,
)
from tunery.errors import InputError
from tunery.scratch import scratch_folder
from tunery_api.context import dispatcher, is_private, project, store
from tunery_api.ingestion import shown_name, with_optional_inputs
from tunery_api.problems import StatusError
from tunery_api.targets import resolve_target
from tunery_common import plugins
from tunery_common.field_errors import blaming
from tunery_common.keys import json_digest
from tunery_common.target_options import check_sizes_for_target, request_for_target
from tunery_common.versions import compiler_version
from tunery_formats.calibration.fitting import check_fit
from tunery_formats.calibration.stored import INDEX_FILE
from tunery_formats.shapes import resolve_shape_sets
from tunery_storage.builds import Hit, build_key
from tunery_storage.files import BlobRemoved
from tunery_storage.job_rows import JobRow, Origin, Submitter
from tunery_storage.jobs import KeyTaken
from tunery_storage.workers import WorkerStatus


def submit(wanted: JobRequest, idempotency_key: str | None = None) -> JobRow:
    """With a key that was used before, it gives that job as it is now."""
    address = None if is_private() else request.url_root
    submitter = Submitter(**dict(g.caller.actor), service_url=address)
    origin = Origin(request_id=g.request_id, submitted_by=submitter)
    if idempotency_key is not None:
        origin.idempotency_key = check_idempotency_key(idempotency_key)
        origin.request_digest = request_digest(wanted)
    try:
        job = store().jobs.made_from(project(), origin) or _create(wanted, origin)
    except KeyTaken:  # By the same request, sent twice at once.
        return submit(wanted, idempotency_key)
    bind_contextvars(job_id=job.id)
    return job


def request_digest(wanted: Request) -> str:
    """A field that a later release adds leaves it the same."""
    fields = wanted.model_dump(mode="json", exclude_defaults=True)
    # The stored digests of jobs with this budget leave it out, as it was once the default.
    if fields.get("tuning", {}).get("budget_s") == TuningDefaults.budget_s:
        del fields["tuning"]["budget_s"]
    return json_digest({name: v for name, v in fields.items() if name != "tuning" or v})


def _create(wanted: JobRequest, origin: Origin) -> JobRow:
    model = store().models.get(project(), wanted.model).document
    origin.model_name = shown_name(wanted.model_name or "") or model.last_name
    wanted = wanted.model_copy(update={"model_name": None})
    calibration = None
    if wanted.calibration is not None:
        calibration = store().calibrations.get(project(), wanted.calibration)
    shape_sets = _shape_sets(model, wanted, calibration.document if calibration else None)
    wanted = _within_budget_limit(wanted)
    _check_tensors(shape_sets)
    worker_statuses = dispatcher().worker_statuses()
    target, host = resolve_target(wanted.target, worker_statuses, store().settings.targets)
    # Before the first worker, the best guess at its tuners and compiler is this installation's.
    plugins.check_tuner(wanted.tuning.tuner, host.tuners if host else None)
    wanted = request_for_target(wanted, target)
    check_sizes_for_target(shape_sets, target)
    if calibration:
        _check_calibration(calibration.files[INDEX_FILE], shape_sets)
    if wanted.pin is not None:
        store().pins.get(project(), wanted.pin)
    hardware = hit = None
    if target is not None:
        hardware = target.hardware
        if host and WorkerStatus(host, is_live=True) not in worker_statuses:
            # It may be from before an upgrade, and its artifacts must not outlive a fix.
            host = host.model_copy(update={"compiler": compiler_version()})
        builder = host.builder_for(hardware) if host else compiler_version()
        key = build_key(wanted, shape_sets, hardware, builder)
        hit = store().builds.find_hit(project(), key, wanted)
    queue = dispatcher().queue_for(hardware)

    def create(hit: Hit | None) -> JobRow:
        if not (hit and hit.is_verified):
            _check_queue()
        return store().jobs.create(project(), wanted, shape_sets, hardware, queue, hit, origin)

    try:
        job = create(hit)
    except BlobRemoved:  # The artifact was garbage, and has just been collected.
        job = create(None)
    if job.state == "queued":
        dispatcher().announce(job.id, queue)
    return job


def _within_budget_limit(wanted: JobRequest) -> JobRequest:
    """A request with no budget is never refused. Automatic tuning keeps to the limit by itself."""
    limits, options = store().settings.limits, wanted.effective_tuning
    if (options.trials == 0 or options.is_automatic) and not wanted.searches_precisions:
        return wanted
    if options.budget_s is not None:
        with blaming("tuning", "budget_s"):
            limits.check("budget_s", options.budget_s, f"The budget is {options.budget_s:,g} s")
    if options.fixed_budget_s <= limits.budget_s:
        return wanted
    tuning = wanted.tuning.model_copy(update={"budget_s": limits.budget_s})
    return wanted.model_copy(update={"tuning": tuning})


def _check_tensors(shape_sets: list[list[InputTensor]]) -> None:
    limits = store().settings.limits
    for spec in (spec for inputs in shape_sets for spec in inputs):
        with blaming("shapes", spec.name):
            limits.check_tensor(spec.name, spec.typical_shape, np.dtype(spec.dtype).itemsize)


def _check_calibration(index: FileDigest, shape_sets: list[list[InputTensor]]) -> None:
    with scratch_folder(store().settings.scratch, "calibration-") as folder:
        store().files.get(index, folder / INDEX_FILE)
        check_fit(folder / INDEX_FILE, shape_sets)


def _check_queue() -> None:
    limits = store().settings.limits
    if store().jobs.count_queued(project()) >= limits.queued_jobs:
        message = f"The project's queued jobs have reached {limits.describe('queued_jobs')}."
        raise StatusError(429, "queue_full", message)


def _shape_sets(
    model: Model, wanted: JobRequest, calibration: Calibration | None
) -> list[list[InputTensor]]:
    samples = store().samples.get(project(), wanted.samples).document if wanted.samples else None
    try:
        return resolve_shape_sets(model, wanted, samples, calibration)
    except InputError as error:
        is_listed = model.format != "onnx" or model.optional_inputs is not None
        if is_listed or error.code not in ("unknown_input", "invalid_samples"):
            raise
    model = with_optional_inputs(store().models.get(project(), model.id))
    return resolve_shape_sets(model, wanted, samples, calibration)
