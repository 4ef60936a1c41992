"""Jobs, from creation to deletion, and their artifacts."""

from urllib.parse import urljoin

import numpy as np
from apiflask import APIBlueprint
from flask import g, request
from structlog.contextvars import bind_contextvars

from tunery import plugins
from tunery.errors import ConflictError, DamagedError
from tunery.fitting import fitted
from tunery.types import (
    Artifact,
    ArtifactList,
    FixedTensor,
    Job,
    JobPage,
    JobPageRequest,
    JobRequest,
)
from tunery.versions import compiler_version
from tunery_api.context import dispatcher, project, store
from tunery_api.problems import Refusal
from tunery_api.targets import resolve_target
from tunery_formats.shapes import pin_shape_sets
from tunery_storage.builds import Hit, build_key
from tunery_storage.files import NotHeld
from tunery_storage.jobs import JobRow

blueprint = APIBlueprint("jobs", __name__, url_prefix="/v1/jobs")


@blueprint.post("")
@blueprint.input(JobRequest, arg_name="wanted")
@blueprint.output(Job, status_code=201)
def create_job(wanted: JobRequest) -> Job:
    """Create a job. A cache hit comes back already succeeded."""
    shape_sets = _shape_sets(wanted)
    _check_limits(wanted, shape_sets)
    target, host = resolve_target(wanted.target, dispatcher().sightings(), store().settings.targets)
    # Before the first worker, the best guess at its tuners and compiler is this installation's.
    plugins.check_tuner(wanted.tuning.tuner, host.tuners if host else None)
    wanted = fitted(wanted, target)
    if wanted.pin is not None:
        store().pins.get(project(), wanted.pin)
    hardware = hit = None
    if target is not None:
        hardware = target.hardware
        key = build_key(wanted, shape_sets, hardware, host.compiler if host else compiler_version())
        hit = store().builds.find_hit(project(), key, wanted)
    queue = dispatcher().queue_for(hardware)

    def create(hit: Hit | None) -> JobRow:
        if not (hit and hit.is_verified):
            _check_queue()
        return store().jobs.create(
            project(), wanted, shape_sets, hardware, queue, hit, g.request_id
        )

    try:
        job = create(hit)
    except NotHeld:  # The artifact was garbage, and has just been collected.
        job = create(None)
    bind_contextvars(job_id=job.id)
    if job.state == "queued":
        dispatcher().announce(job.id, queue)
    return job.public()


@blueprint.get("")
@blueprint.input(JobPageRequest, location="query", arg_name="wanted")
@blueprint.output(JobPage)
def list_jobs(wanted: JobPageRequest) -> JobPage:
    """List the project's jobs."""
    return store().jobs.page(project(), wanted)


@blueprint.get("/<job_id>")
@blueprint.output(Job)
def read_job(job_id: str) -> Job:
    """Read a job."""
    return store().jobs.get(project(), job_id).public()


@blueprint.delete("/<job_id>")
@blueprint.output({}, status_code=204)
def delete_job(job_id: str) -> str:
    """Delete a job that has ended. Its records stay."""
    store().jobs.delete(project(), job_id)
    return ""


@blueprint.post("/<job_id>/cancel")
@blueprint.output(Job)
def cancel_job(job_id: str) -> Job:
    """Cancel a job. What it has measured is kept."""
    return store().jobs.cancel(project(), job_id).public()


@blueprint.get("/<job_id>/artifacts")
@blueprint.output(ArtifactList)
def list_artifacts(job_id: str) -> ArtifactList:
    """List a succeeded job's files, each with a signed URL that expires."""
    job = store().jobs.get(project(), job_id)
    if job.artifacts is None:
        raise ConflictError(
            "no_artifacts", f"Only a succeeded job has artifacts, and this one is {job.state}."
        )
    if not store().files.are_sound(job.artifacts.values()):
        message = "A stored file of this job is missing or damaged. Submit the job again."
        raise DamagedError("blob_damaged", message)
    blobs, lifetime_s = store().blobs, store().settings.url_lifetime_s
    artifacts = [
        Artifact(
            name=name,
            size=blob.size,
            sha256=blob.sha256,
            url=urljoin(request.url_root, blobs.url(blob, name, lifetime_s)),
        )
        for name, blob in job.artifacts.items()
    ]
    return ArtifactList(artifacts=artifacts)


def _check_limits(wanted: JobRequest, shape_sets: list[list[FixedTensor]]) -> None:
    limits, budget_s = store().settings.limits, wanted.effective_tuning.budget_s
    if wanted.effective_tuning.trials != 0:
        limits.check("budget_s", budget_s, f"The budget is {budget_s:,g} s")
    for spec in (spec for inputs in shape_sets for spec in inputs):
        limits.check_tensor(spec.name, spec.shape, np.dtype(spec.dtype).itemsize)


def _check_queue() -> None:
    limits = store().settings.limits
    if store().jobs.count_queued(project()) >= limits.queued_jobs:
        message = f"The project's queued jobs have reached {limits.passed('queued_jobs')}."
        raise Refusal(429, "queue_full", message)


def _shape_sets(wanted: JobRequest) -> list[list[FixedTensor]]:
    model = store().models.get(project(), wanted.model).document
    samples = store().samples.get(project(), wanted.samples).document if wanted.samples else None
    return pin_shape_sets(model, wanted, samples)
