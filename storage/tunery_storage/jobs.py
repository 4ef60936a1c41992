"""Jobs as clients see them: from creation to deletion. `leases` has the workers' side."""

import re
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    cast,
    delete,
    exc,
    exists,
    func,
    insert,
    select,
    update,
)

from tunery.constants import UNFINISHED, JobState
from tunery.documents import InputTensor, JobPage, JobPageRequest, JobRequest, TuningSummary
from tunery.documents.releases import Reference
from tunery.errors import ConflictError, InputError, some
from tunery_common.hardware import Hardware
from tunery_storage import counters
from tunery_storage.builds import Build, Hit
from tunery_storage.database import Database
from tunery_storage.files import hold, release
from tunery_storage.job_rows import JobRow, Origin, job_not_found
from tunery_storage.paging import read_page
from tunery_storage.release_moves import release_job
from tunery_storage.searching import contains, field_of, pattern_for
from tunery_storage.tables import jobs, release_jobs
from tunery_storage.uploads import Uploads

IS_RELEASED = exists().where(release_jobs.c.job == jobs.c.id)


class KeyTaken(Exception):
    """Another job has just been made with this idempotency key."""


def ended(state: JobState) -> dict[str, Any]:
    return {"state": state, "finished_at": time.time(), "is_news": True}


def succeeded(build: Build, tuning: TuningSummary) -> dict[str, Any]:
    shown = {"verification", "accuracy", "latency_ms", "speed", "warnings"}
    result = build.model_dump(include=shown)
    artifacts = {name: blob.model_dump() for name, blob in build.files.items()}
    columns = {"stage": "done", "artifacts": artifacts, "tuning": tuning.model_dump()}
    if sets := build.model_dump(include={"shape_sets"})["shape_sets"]:
        result |= {"inputs": sets[0], "more_inputs": sets[1:]}
    return ended("succeeded") | result | columns


def delete_jobs(connection: Connection, job_ids: Collection[str]) -> set[str]:
    """Those that no release has. Returns their ids."""
    chosen = jobs.c.id.in_(job_ids)
    # A promotion holds this lock, and only a statement that begins after it sees its version.
    connection.execute(select(jobs.c.id).where(chosen).order_by(jobs.c.id).with_for_update())
    rows = delete(jobs).where(chosen, ~IS_RELEASED).returning(jobs.c.id, jobs.c.artifacts)
    deleted = connection.execute(rows).all()
    release(connection, (row.artifacts for row in deleted))
    return {row.id for row in deleted}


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
        shape_sets: list[list[InputTensor]],
        hardware: Hardware | None,
        queue: str,
        hit: Hit | None = None,
        origin: Origin | None = None,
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
            **dict(origin or Origin()),
            created_at=time.time(),
        ).model_dump(mode="json")
        answer = hit if hit and hit.is_verified else None
        columns |= succeeded(answer.build, answer.tuning) if answer else {}
        job = JobRow.model_validate(columns)
        with self._database.transaction() as connection:
            try:
                connection.execute(insert(jobs), columns)
            except exc.IntegrityError as error:
                raise KeyTaken from error
            for uploads in self._uploads:
                uploads.use(connection, project, request)
            if answer:
                job = release_job(connection, job.id) if request.release else job
                hold(connection, answer.build.files.values())
                counted = {(counters.JOBS_ENDED, "succeeded"): 1, (counters.CACHE, "hit"): 1}
                counters.count(connection, counted)
        return job

    def get(self, project: str, job_id: str) -> JobRow:
        with self._database.transaction() as connection:
            row = connection.execute(select(jobs).filter_by(project=project, id=job_id)).first()
        if row is None:
            raise job_not_found(job_id)
        return JobRow.model_validate(row)

    def made_from(self, project: str, origin: Origin) -> JobRow | None:
        """The job that has its idempotency key."""
        if (key := origin.idempotency_key) is None:
            return None
        query = select(jobs).filter_by(project=project, idempotency_key=key)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        if row and row.request_digest != origin.request_digest:
            message = f"The Idempotency-Key has made job {row.id}, from another request."
            raise InputError("idempotency_key_reused", message)
        return JobRow.model_validate(row) if row else None

    def page(self, project: str, request: JobPageRequest) -> JobPage:
        wanted = self._conditions(project, request)
        rows, following = read_page(self._database, jobs, request, *wanted, project=project)
        return JobPage(jobs=[JobRow.model_validate(row).public() for row in rows], next=following)

    def _conditions(self, project: str, wanted: JobPageRequest) -> Iterator[ColumnElement[bool]]:
        if wanted.state:
            yield jobs.c.state == wanted.state
        if wanted.model:
            yield field_of(jobs.c.request, "model") == wanted.model
        if wanted.name:
            yield contains(jobs.c.model_name, wanted.name)
        if wanted.target:
            is_asked_for = contains(field_of(jobs.c.request, "target"), wanted.target)
            yield is_asked_for | self._has_hardware_named(project, wanted.target)

    def _has_hardware_named(self, project: str, text: str) -> ColumnElement[bool]:
        """That name is not stored. But a project's jobs have few kinds of hardware between them."""
        stored, pattern = cast(jobs.c.hardware, Text), re.compile(pattern_for(text))
        query = select(stored).where(jobs.c.project == project, stored != "null").distinct()
        with self._database.transaction() as connection:
            kinds = connection.scalars(query).all()
        return stored.in_(
            [k for k in kinds if pattern.search(Hardware.model_validate_json(k).name)]
        )

    def last_with_file(self, project: str, sha256: str) -> str | None:
        """The id of the latest job that has it."""
        has_it = cast(jobs.c.artifacts, Text).contains(f'"{sha256}"', autoescape=True)
        rows, _ = read_page(self._database, jobs, JobPageRequest(limit=1), has_it, project=project)
        return rows[0].id if rows else None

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
        versions = select(release_jobs.c.release, release_jobs.c.version).filter_by(job=job_id)
        with self._database.transaction() as connection:
            delete_jobs(connection, [job_id])
            kept_by = [str(Reference(*row)) for row in connection.execute(versions)]
        if kept_by:
            message = f"Job {job_id} is released as {some(kept_by)}, so it is kept."
            raise ConflictError("in_use", message)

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
