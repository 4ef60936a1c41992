"""Jobs that would build the same in the same way. One runs, and the others become cache hits."""

from collections.abc import Mapping

from sqlalchemy import select

from tunery_common.hardware import Hardware
from tunery_common.keys import json_digest
from tunery_storage.builds import build_key
from tunery_storage.database import Database
from tunery_storage.job_rows import JobRow
from tunery_storage.tables import jobs


def work_of(job: JobRow, hardware: Hardware, builder: str) -> str:
    key = build_key(job.request, job.shape_sets, hardware, builder)
    return json_digest([job.project, key, job.request.tuning.model_dump()])


def running_twins(database: Database, project: str, models: Mapping[str, str]) -> dict[str, str]:
    """For those queued jobs that have one, its id. `models` are the jobs' models, by their ids.

    A job's `work` will not do, since it has none until a worker has tried to take it.
    """
    at_work = select(jobs).filter_by(project=project, state="running")
    with database.transaction() as connection:
        rows = connection.execute(at_work.where(jobs.c.work.is_not(None)))
        running = list(map(JobRow.model_validate, rows))
        busy = {job.request.model for job in running}
        if not (alike := [job_id for job_id, model in models.items() if model in busy]):
            return {}
        rows = connection.execute(select(jobs).where(jobs.c.id.in_(alike)))
        queued = list(map(JobRow.model_validate, rows))
    twins = {work_of(job, job.hardware, ""): job.id for job in running if job.hardware}
    local = {job.hardware for job in running if job.hardware and job.hardware.is_local}
    return {
        job.id: twin
        for job in queued
        for hardware in ([job.hardware] if job.hardware else local)  # With none, it takes any.
        if (twin := twins.get(work_of(job, hardware, ""))) and twin != job.id
    }
