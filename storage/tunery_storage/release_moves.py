"""Moves a release from one version to another. Its row is locked, so moves take turns."""

import time
import uuid
from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import Connection, insert, select, update

from tunery.constants import UNFINISHED
from tunery.documents.releases import SUPERSEDED, Actor, Promotion, Reference
from tunery.errors import GATE_FAILED, ConflictError, InputError, NotFoundError, gate_message
from tunery_storage.database import upsert_into
from tunery_storage.job_rows import JobRow, job_not_found
from tunery_storage.tables import jobs, release_jobs, release_moves, releases


class Mover(BaseModel):
    """What is kept about the call that moved a release."""

    moved_by: Actor
    idempotency_key: str | None = None
    request_digest: str | None = None


def release_not_found(name: str) -> NotFoundError:
    return NotFoundError("release_not_found", f"There is no release {name!r}.")


def version_not_found(name: str, version: int, last_version: int) -> NotFoundError:
    cause = "It has been pruned" if 0 < version <= last_version else f"The last is {last_version}"
    return NotFoundError("version_not_found", f"{name!r} has no version {version}. {cause}.")


class Versions:
    """Those of one release, as a transaction sees them."""

    def __init__(self, connection: Connection, project: str, name: str) -> None:
        self._connection, self._project, self.name = connection, project, name
        self.place = {"project": project, "release": name}

    def kept(self) -> list[int]:
        query = select(release_jobs.c.version).filter_by(**self.place).distinct()
        return sorted(self._connection.scalars(query))

    def jobs_of(self, version: int) -> dict[str, JobRow]:
        """By target. A version that was pruned has none."""
        query = select(release_jobs.c.target).filter_by(**self.place, version=version)
        query = query.join(jobs, jobs.c.id == release_jobs.c.job).add_columns(jobs)
        rows = self._connection.execute(query.order_by(release_jobs.c.target))
        return {row.target: JobRow.model_validate(row) for row in rows}

    def before(self, version: int) -> int | None:
        """The one that it replaced when it was made. So a rollback skips what was rolled back."""
        made = select(release_moves.c.replaced)
        made = made.filter_by(**self.place, version=version, action="promoted")
        kept = select(release_jobs.c.version).filter_by(**self.place)
        return self._connection.scalar(kept.filter_by(version=made.scalar_subquery()).limit(1))


class LockedRelease(Versions):
    """One that does not exist has version 0. Its transaction must then promote, or raise."""

    def __init__(self, connection: Connection, project: str, name: str) -> None:
        super().__init__(connection, project, name)
        row = upsert_into(connection, releases)
        row = row.values(project=project, name=name, version=0, last_version=0, last_move=0)
        row = row.on_conflict_do_update(index_elements=releases.primary_key, set_={"name": name})
        self._row = connection.execute(row.returning(releases)).one()

    @property
    def current(self) -> int:
        if not self._row.version:
            raise release_not_found(self.name)
        return self._row.version

    def moved_to_by(self, mover: Mover) -> int | None:
        """The version that an earlier call with its idempotency key made current."""
        if mover.idempotency_key is None:
            return None
        query = select(release_moves).filter_by(**self.place, idempotency_key=mover.idempotency_key)
        move = self._connection.execute(query).first()
        if move and move.request_digest != mover.request_digest:
            message = f"The Idempotency-Key has moved {self.name!r} before, by another request."
            raise InputError("idempotency_key_reused", message)
        return move.version if move else None

    def promote(self, wanted: Promotion, mover: Mover) -> int:
        """Returns the version that has the jobs. It is the current one, if that has them."""
        held, coming = self.jobs_of(self._row.version), dict[str, JobRow]()
        for job in self._locked_jobs(set(wanted.jobs)):
            _check_releasable(job, wanted)
            if (other := coming.setdefault(target := _target_of(job, held), job)) is not job:
                message = f"Jobs {other.id} and {job.id} are both for {target!r}. Choose one."
                raise InputError("invalid_request", message)
            if wanted.if_newer and target in held and held[target].created_at > job.created_at:
                raise ConflictError(
                    SUPERSEDED,
                    f"It was not released, since {Reference(self.name, self.current)} has job "
                    f"{held[target].id}, which was submitted later.",
                )
        job_ids = _ids(coming if wanted.drop_others else held | coming)
        if job_ids == _ids(held):
            return self.current
        version = self._row.last_version + 1
        rows = [{"target": target, "job": job_id} for target, job_id in job_ids.items()]
        self._connection.execute(insert(release_jobs).values(**self.place, version=version), rows)
        return self._move("promoted", version, job_ids, mover)

    def roll_back(self, to: int | None, mover: Mover) -> int:
        current = self.current
        if (version := to or self.before(current)) is None:
            message = f"{Reference(self.name, current)} has no earlier version to return to."
            raise ConflictError("no_earlier_version", message)
        if version == current:
            return current
        if not (job_ids := _ids(self.jobs_of(version))):
            raise version_not_found(self.name, version, self._row.last_version)
        return self._move("rolled_back", version, job_ids, mover)

    def _locked_jobs(self, job_ids: Collection[str]) -> list[JobRow]:
        """Against deletion. A running one is not locked, since it may be waiting for this lock."""
        query = select(jobs).filter_by(project=self._project).where(jobs.c.id.in_(job_ids))
        locking = query.filter_by(state="succeeded").order_by(jobs.c.id).with_for_update()
        found = {row.id: row for row in self._connection.execute(query) if row.state != "succeeded"}
        found |= {row.id: row for row in self._connection.execute(locking)}
        if missing := sorted(set(job_ids) - found.keys()):
            raise job_not_found(missing[0])
        return [JobRow.model_validate(found[job_id]) for job_id in sorted(found)]

    def _move(
        self,
        action: Literal["promoted", "rolled_back"],
        version: int,
        job_ids: Mapping[str, str],
        mover: Mover,
    ) -> int:
        number, last_version = self._row.last_move + 1, max(self._row.last_version, version)
        self._connection.execute(
            insert(release_moves).values(
                **self.place,
                number=number,
                id=uuid.uuid4().hex,
                action=action,
                version=version,
                replaced=self._row.version or None,
                jobs=job_ids,
                moved_at=time.time(),
                is_news=True,
                **mover.model_dump(),
            )
        )
        row = update(releases).filter_by(project=self._project, name=self.name)
        row = row.values(version=version, last_version=last_version, last_move=number)
        self._row = self._connection.execute(row.returning(releases)).one()
        return version


def release_job(connection: Connection, job_id: str) -> JobRow:
    """In the transaction in which a job that names a release succeeds, so that both happen once."""
    row = update(jobs).filter_by(id=job_id).returning(jobs)
    job = JobRow.model_validate(connection.execute(select(jobs).filter_by(id=job_id)).one())
    assert job.request.release and job.submitted_by
    if job.failures_of(job.request.gates):
        return job
    release = LockedRelease(connection, job.project, job.request.release)
    wanted, mover = Promotion(jobs=[job.id], if_newer=True), Mover(moved_by=job.submitted_by)
    try:
        row = row.values(release_version=release.promote(wanted, mover))
    except ConflictError as superseded:
        row = row.values(warnings=[*job.warnings, superseded.message])
    return JobRow.model_validate(connection.execute(row).one())


def _check_releasable(job: JobRow, wanted: Promotion) -> None:
    if job.state != "succeeded":
        code = "job_unfinished" if job.state in UNFINISHED else "no_artifacts"
        message = f"Only a succeeded job can be released, and job {job.id} is {job.state}."
        raise ConflictError(code, message)
    if failures := job.failures_of(job.request.gates) or job.failures_of(wanted.gates):
        raise ConflictError(GATE_FAILED, f"Job {job.id} was not released. {gate_message(failures)}")


def _target_of(job: JobRow, held: Mapping[str, JobRow]) -> str:
    """The name that was asked for, so that `host` keeps its URL when the workers change.

    Hardware that the release has under another name stays under that one.
    """
    if job.request.target in held:
        return job.request.target
    return next((name for name in held if held[name].target == job.target), job.request.target)


def _ids(by_target: Mapping[str, JobRow]) -> dict[str, str]:
    return {target: by_target[target].id for target in sorted(by_target)}
