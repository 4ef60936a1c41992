"""Jobs as clients see them: created, read and cancelled. `leases` has the workers' side."""

import time
import uuid
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import insert, select, update

from tunery.digests import FileDigest
from tunery.errors import ConflictError, NotFoundError
from tunery.hardware import Hardware
from tunery.types import (
    FixedTensor,
    Job,
    JobError,
    JobRequest,
    JobState,
    TuningSummary,
    Verification,
)
from tunery_storage.builds import Build, Hit
from tunery_storage.database import Database
from tunery_storage.tables import jobs

UNFINISHED = ("queued", "running")


class JobRow(BaseModel, from_attributes=True):
    id: str
    project: str
    request: JobRequest
    inputs: list[FixedTensor]
    more_inputs: list[list[FixedTensor]]  # The sets of shapes after the first.
    hardware: Hardware | None
    queue: str
    state: JobState = "queued"
    stage: str = "queued"
    cache: Literal["hit", "miss"] = "miss"
    tuning: TuningSummary = TuningSummary()
    verification: Verification = Verification()
    latency_ms: float | None = None
    error: JobError | None = None
    artifacts: dict[str, FileDigest] | None = None
    attempts: int = 0
    created_at: float
    finished_at: float | None = None

    @property
    def threads(self) -> int | None:
        return self.request.threads or (self.hardware.cores if self.hardware else None)

    @property
    def shape_sets(self) -> list[list[FixedTensor]]:
        return [self.inputs, *self.more_inputs]

    def public(self) -> Job:
        return Job(
            id=self.id,
            state=self.state,
            stage=self.stage,
            cache=self.cache,
            model=self.request.model,
            target=self.hardware.name if self.hardware else self.request.target,
            threads=self.threads,
            precision=self.request.precision,
            inputs=self.inputs,
            shape_sets=self.shape_sets,
            tuning=self.tuning,
            verification=self.verification,
            latency_ms=self.latency_ms,
            error=self.error,
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            finished_at=datetime.fromtimestamp(self.finished_at, UTC) if self.finished_at else None,
        )


def ended(state: JobState) -> dict[str, Any]:
    return {"state": state, "finished_at": time.time()}


def succeeded(build: Build, tuning: TuningSummary) -> dict[str, Any]:
    result = build.model_dump(include={"verification", "latency_ms"})
    artifacts = {name: blob.model_dump() for name, blob in build.files.items()}
    columns = {"stage": "done", "artifacts": artifacts, "tuning": tuning.model_dump()}
    return ended("succeeded") | result | columns


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        project: str,
        request: JobRequest,
        shape_sets: list[list[FixedTensor]],
        hardware: Hardware | None,
        queue: str,
        hit: Hit | None = None,
    ) -> JobRow:
        """A queued job, or a finished one if `hit` leaves nothing to do."""
        columns = JobRow(
            id=uuid.uuid4().hex,
            project=project,
            request=request,
            inputs=shape_sets[0],
            more_inputs=shape_sets[1:],
            hardware=hardware,
            queue=queue,
            cache="hit" if hit else "miss",
            created_at=time.time(),
        ).model_dump(mode="json")
        if hit and hit.is_verified:
            columns |= succeeded(hit.build, hit.tuning)
        with self._database.transaction() as connection:
            connection.execute(insert(jobs).values(columns))
        return JobRow.model_validate(columns)

    def get(self, project: str, job_id: str) -> JobRow:
        with self._database.transaction() as connection:
            row = connection.execute(select(jobs).filter_by(project=project, id=job_id)).first()
        if row is None:
            raise NotFoundError("job_not_found", f"There is no job {job_id!r}.")
        return JobRow.model_validate(row)

    def cancel(self, project: str, job_id: str) -> JobRow:
        """End a job now. Its worker finds the lease gone, and stops."""
        change = update(jobs).filter_by(project=project, id=job_id).values(ended("cancelled"))
        with self._database.transaction() as connection:
            connection.execute(change.where(jobs.c.state.in_(UNFINISHED)))
        job = self.get(project, job_id)
        if job.state != "cancelled":
            raise ConflictError("job_finished", f"Job {job_id} has already {job.state}.")
        return job
