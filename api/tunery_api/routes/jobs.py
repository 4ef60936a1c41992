"""Creating, reading and cancelling jobs, and listing their artifacts."""

from urllib.parse import urljoin

from apiflask import APIBlueprint
from flask import request

from tunery import plugins
from tunery.errors import ConflictError
from tunery.fitting import fitted
from tunery.types import Artifact, ArtifactList, FixedTensor, Job, JobRequest
from tunery.versions import compiler_version
from tunery_api.context import dispatcher, project, store
from tunery_api.targets import resolve_target
from tunery_formats.shapes import pin_shape_sets
from tunery_storage.builds import build_key

blueprint = APIBlueprint("jobs", __name__, url_prefix="/v1/jobs")


@blueprint.post("")
@blueprint.input(JobRequest, arg_name="wanted")
@blueprint.output(Job, status_code=201)
def create_job(wanted: JobRequest) -> Job:
    """Create a job. A cache hit comes back already succeeded."""
    shape_sets = _shape_sets(wanted)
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
    job = store().jobs.create(project(), wanted, shape_sets, hardware, queue, hit)
    if job.state == "queued":
        dispatcher().announce(job.id, queue)
    return job.public()


@blueprint.get("/<job_id>")
@blueprint.output(Job)
def read_job(job_id: str) -> Job:
    """Read a job."""
    return store().jobs.get(project(), job_id).public()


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


def _shape_sets(wanted: JobRequest) -> list[list[FixedTensor]]:
    model = store().models.get(project(), wanted.model).document
    samples = store().samples.get(project(), wanted.samples).document if wanted.samples else None
    return pin_shape_sets(model, wanted, samples)
