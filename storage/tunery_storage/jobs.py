"""Jobs as clients see them: from creation to deletion. `leases` has the workers' side."""

import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from sqlalchemy import delete, func, insert, select, update

from tunery.digests import FileDigest
from tunery.errors import ConflictError, NotFoundError
from tunery.hardware import Hardware
from tunery.types import (
    FixedTensor,
    Job,
    JobError,
    JobPage,
    JobPageRequest,
    JobRequest,
    JobState,
    TuningSummary,
    Verification,
)
from tunery_storage import counters
from tunery_storage.builds import Build, Hit
from tunery_storage.database import Database
from tunery_storage.files import hold
from tunery_storage.paging import read_page
from tunery_storage.tables import UNFINISHED, jobs
from tunery_storage.uploads import Uploads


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
    crashes: int = 0
    request_id: str | None = None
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
            attempts=self.attempts,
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


class Backlog(NamedTuple):
    state: str
    queue: str
    jobs: int
    oldest_created_at: float


class Jobs:
    def __init__(self, database: Database, uploads: Sequence[Uploads[Any]]) -> None:
        self._database = database
        self._uploads = uploads

    def create(
        self,
        project: str,
        request: JobRequest,
        shape_sets: list[list[FixedTensor]],
        hardware: Hardware | None,
        queue: str,
        hit: Hit | None = None,
        request_id: str | None = None,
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
            request_id=request_id,
            created_at=time.time(),
        ).model_dump(mode="json")
        answer = hit if hit and hit.is_verified else None
        columns |= succeeded(answer.build, answer.tuning) if answer else {}
        with self._database.transaction() as connection:
            connection.execute(insert(jobs), columns)
            for uploads in self._uploads:
                uploads.use(connection, project, request)
            if answer:
                hold(connection, answer.build.files.values())
                counted = {(counters.JOBS_ENDED, "succeeded"): 1, (counters.CACHE, "hit"): 1}
                counters.count(connection, counted)
        return JobRow.model_validate(columns)

    def get(self, project: str, job_id: str) -> JobRow:
        with self._database.transaction() as connection:
            row = connection.execute(select(jobs).filter_by(project=project, id=job_id)).first()
        if row is None:
            raise NotFoundError("job_not_found", f"There is no job {job_id!r}.")
        return JobRow.model_validate(row)

    def page(self, project: str, request: JobPageRequest) -> JobPage:
        wanted = request.model_dump(include={"state"}, exclude_none=True)
        rows, following = read_page(self._database, jobs, request, project=project, **wanted)
        return JobPage(jobs=[JobRow.model_validate(row).public() for row in rows], next=following)

    def count_queued(self, project: str) -> int:
        query = select(func.count()).where(jobs.c.project == project, jobs.c.state == "queued")
        with self._database.transaction() as connection:
            return connection.scalar(query) or 0

    def backlog(self) -> list[Backlog]:
        """The unfinished jobs of all projects."""
        group = jobs.c.state, jobs.c.queue
        query = select(*group, func.count(), func.min(jobs.c.created_at)).group_by(*group)
        with self._database.transaction() as connection:
            rows = connection.execute(query.where(jobs.c.state.in_(UNFINISHED)))
            return [Backlog(*row) for row in rows]

    def delete(self, project: str, job_id: str) -> None:
        """Its files stay until garbage is collected."""
        if (state := self.get(project, job_id).state) in UNFINISHED:
            raise ConflictError("job_unfinished", f"Job {job_id} is {state}. Cancel it first.")
        with self._database.transaction() as connection:
            connection.execute(delete(jobs).filter_by(project=project, id=job_id))

    def cancel(self, project: str, job_id: str) -> JobRow:
        """End a job now. Its worker finds the lease gone, and stops."""
        change = update(jobs).filter_by(project=project, id=job_id).values(ended("cancelled"))
        with self._database.transaction() as connection:
            changed = connection.execute(change.where(jobs.c.state.in_(UNFINISHED))).rowcount
            counters.count(connection, {(counters.JOBS_ENDED, "cancelled"): changed})
        job = self.get(project, job_id)
        if job.state != "cancelled":
            raise ConflictError("job_finished", f"Job {job_id} has already {job.state}.")
        return job
