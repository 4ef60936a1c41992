"""Jobs as workers see them: claimed atomically, and changed only while the lease holds."""

import time
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Connection, func, select, update

from tunery.hardware import Hardware
from tunery.types import JobError, TuningSummary
from tunery_storage.builds import Build, add_build
from tunery_storage.database import Database
from tunery_storage.jobs import UNFINISHED, JobRow, ended, succeeded
from tunery_storage.records import add_entry
from tunery_storage.tables import jobs

MAX_ATTEMPTS = 3
PRIVATE_QUEUE = "private"  # Run by the process that made the job, and by no worker.

_QUEUED = {"state": "queued", "stage": "queued"}


class LeaseLost(Exception):
    """The job was cancelled, or has passed to another worker."""


class Lease:
    """One attempt at a job. The attempt's number fences off every earlier holder."""

    def __init__(self, database: Database, job: JobRow, duration_s: float) -> None:
        self.job = job
        self.duration_s = duration_s
        self._database = database

    def renew(self) -> None:
        self.report(lease_expires_at=time.time() + self.duration_s)

    def report(self, **columns: Any) -> None:
        with self._database.transaction() as connection:
            self._change(connection, columns)

    def hand_back(self) -> None:
        self.report(**_QUEUED)

    def fail(self, error: JobError) -> None:
        self.report(error=error, **ended("failed"))

    def publish(self, build: Build, tuning: TuningSummary) -> None:
        """End the job, settle its workloads and enter its artifact in the cache, all or none."""
        options = self.job.request.effective_tuning
        with self._database.transaction() as connection:
            self._change(connection, succeeded(build, tuning))
            add_build(connection, self.job.project, build)
            for lookup in build.lookups:
                if effort := lookup.effort(options):
                    add_entry(connection, self.job.project, lookup.subject.settled([effort]))

    def _change(self, connection: Connection, columns: dict[str, Any]) -> None:
        values = {k: v.model_dump() if isinstance(v, BaseModel) else v for k, v in columns.items()}
        held = update(jobs).filter_by(id=self.job.id, state="running", attempts=self.job.attempts)
        if connection.execute(held.values(values)).rowcount == 0:
            raise LeaseLost(self.job.id)


class Leases:
    def __init__(self, database: Database, duration_s: float) -> None:
        self._database = database
        self._duration_s = duration_s

    def claim(self, job_id: str, hardware: Hardware) -> Lease | None:
        """Take a queued job, if it is still there. One for a worker's CPU gets `hardware`."""
        change = update(jobs).filter_by(id=job_id, state="queued")
        change = change.values(
            state="running",
            stage="starting",
            attempts=jobs.c.attempts + 1,
            lease_expires_at=time.time() + self._duration_s,
        )
        with self._database.transaction() as connection:
            row = connection.execute(change.returning(jobs)).first()
            if row is None:
                return None
            job = JobRow.model_validate(row)
            if job.hardware is None or (job.hardware.is_local and not job.hardware.gpu):
                job.hardware = hardware
                pin = update(jobs).filter_by(id=job_id).values(hardware=hardware.model_dump())
                connection.execute(pin)
        return Lease(self._database, job, self._duration_s)

    def reclaim_expired(self) -> None:
        """Queue again the jobs whose worker has gone silent, or fail those past hope."""
        expiry = func.coalesce(jobs.c.lease_expires_at, jobs.c.created_at + self._duration_s)
        expired = update(jobs).where(expiry < time.time())
        private = expired.where(jobs.c.state.in_(UNFINISHED), jobs.c.queue == PRIVATE_QUEUE)
        running = expired.where(jobs.c.state == "running")
        with self._database.transaction() as connection:
            for lost, message in (
                (private, "The `tunery compile` that ran this job has ended."),
                (
                    running.where(jobs.c.attempts >= MAX_ATTEMPTS),
                    f"The job lost its worker {MAX_ATTEMPTS} times. See the workers' logs.",
                ),
            ):
                error = JobError(code="worker_lost", message=message).model_dump()
                connection.execute(lost.values(error=error, **ended("failed")))
            connection.execute(running.values(_QUEUED))

    def oldest_waiting(self, queues: list[str]) -> JobRow | None:
        query = select(jobs).where(jobs.c.state == "queued", jobs.c.queue.in_(queues))
        with self._database.transaction() as connection:
            row = connection.execute(query.order_by(jobs.c.created_at).limit(1)).first()
        return None if row is None else JobRow.model_validate(row)
