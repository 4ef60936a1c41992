"""Tells queued jobs their places, and what they wait for."""

from collections.abc import Sequence

from tunery.documents import Job, Waiting
from tunery_api.context import dispatcher


def with_waiting(jobs: Sequence[Job]) -> list[Job]:
    """The caller's own jobs, with `waiting` filled in for those that are queued."""
    if any(seen.is_live for seen in dispatcher().worker_statuses()):
        return list(jobs)
    waiting = Waiting(reason="no_worker", message="No worker is live, so it waits.")
    return [
        job.model_copy(update={"waiting": waiting}) if job.state == "queued" else job
        for job in jobs
    ]
