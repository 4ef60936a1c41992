"""Jobs, from creation to deletion, and their artifacts."""

from apiflask import APIBlueprint
from flask import request

from tunery.documents import ArtifactList, Job, JobLog, JobPage, JobPageRequest, JobRequest
from tunery_api.context import project, store, webhook_sender
from tunery_api.links import files_of, linked
from tunery_api.submission import submit
from tunery_api.waiting import with_waiting

blueprint = APIBlueprint("jobs", __name__, url_prefix="/v1/jobs")


@blueprint.post("")
@blueprint.input(JobRequest, arg_name="wanted")
@blueprint.output(Job, status_code=201)
def create_job(wanted: JobRequest) -> Job:
    """Create a job. A cache hit comes back already succeeded."""
    return with_waiting([submit(wanted, request.headers.get("Idempotency-Key")).public()])[0]


@blueprint.get("")
@blueprint.input(JobPageRequest, location="query", arg_name="wanted")
@blueprint.output(JobPage)
def list_jobs(wanted: JobPageRequest) -> JobPage:
    """List the project's jobs."""
    page = store().jobs.page(project(), wanted)
    return page.model_copy(update={"jobs": with_waiting(page.jobs)})


@blueprint.get("/<job_id>")
@blueprint.output(Job)
def read_job(job_id: str) -> Job:
    """Read a job."""
    return with_waiting([store().jobs.get(project(), job_id).public()])[0]


@blueprint.get("/<job_id>/logs")
@blueprint.output(JobLog)
def read_log(job_id: str) -> JobLog:
    """Read what has happened to a job so far."""
    return JobLog(lines=store().jobs.get(project(), job_id).public_log())


@blueprint.delete("/<job_id>")
@blueprint.output({}, status_code=204)
def delete_job(job_id: str) -> str:
    """Delete a job that has ended. Its records stay."""
    if sender := webhook_sender():
        sender.enqueue()  # Or its webhooks might go with it.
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
    files = files_of(store().jobs.get(project(), job_id))
    return ArtifactList(artifacts=[linked(name, blob) for name, blob in files.items()])
