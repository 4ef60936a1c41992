"""Jobs as workers see them: claimed atomically, and changed only while the lease holds."""

import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Connection, Row, delete, exc, exists, func, select, update

from tunery.constants import UNFINISHED
from tunery.documents import JobError, LogLine, TuningSummary
from tunery_common.cores import own_cores
from tunery_common.hardware import Hardware
from tunery_storage import counters
from tunery_storage.builds import Build, add_build, is_cached
from tunery_storage.claims import Claims
from tunery_storage.counters import Amounts, count
from tunery_storage.database import Database, Now
from tunery_storage.files import hold
from tunery_storage.job_rows import JobRow
from tunery_storage.jobs import ended, succeeded
from tunery_storage.records import add_entry
from tunery_storage.release_moves import release_job
from tunery_storage.tables import claims, jobs, tallies
from tunery_storage.turns import Queues, has_ready_job, take_turn

PRIVATE_QUEUE = "private"  # Run by the process that made the job, and by no worker.

_QUEUED: dict[str, Any] = {"state": "queued", "stage": "queued"}
_MOST_LOG_LINES = 500  # They lie in the row, which every look at the job reads.

WorkOf = Callable[[JobRow], str | None]


class _NotTaken(Exception):
    """It ends a claim's transaction with nothing changed."""


class LeaseLost(Exception):
    """The job was cancelled, or has passed to another worker."""


class Lease:
    """One attempt at a job. The attempt's number fences off every earlier holder."""

    def __init__(self, database: Database, job: JobRow, duration_s: float, attempts: int) -> None:
        self.job = job
        self.duration_s = duration_s
        self._database = database
        self._most_crashes = attempts
        self._stage, self._entered = job.stage, time.monotonic()
        self._log, self._is_log_stored = list(job.log), True
        self.claims = Claims(
            database, job, f"{job.id}-{job.attempts}", lambda c: lock_attempt(c, job)
        )

    def note(self, message: str) -> None:
        """A line for the job's log. It is stored with the next report."""
        if len(self._log) < _MOST_LOG_LINES:
            self._log.append(LogLine(time=datetime.now(UTC), message=message))
            self._is_log_stored = False

    def renew(self) -> None:
        with self._database.transaction() as connection:
            self._change(connection, {"lease_expires_at": Now() + self.duration_s})
            self.claims.renew(connection)

    def report(self, counted: Amounts | None = None, **columns: Any) -> None:
        with self._database.transaction() as connection:
            self._change(connection, columns | self._unstored_log())
            count(connection, {**(counted or {}), **self._stage_time(columns)})
        self._is_log_stored = True
        self.job = self.job.model_copy(update={"cache": columns.get("cache", self.job.cache)})
        if columns.get("stage", self._stage) != self._stage:
            self._stage, self._entered = columns["stage"], time.monotonic()

    def hand_back(self) -> None:
        self.report(**_QUEUED)

    def fail(self, error: JobError) -> None:
        self.report({(counters.JOBS_ENDED, "failed"): 1}, error=error, **ended("failed"))

    def crash(self, error: JobError) -> None:
        """Queue the job again, or fail it if that was its last chance."""
        crashes = self.job.crashes + 1
        counted = {(counters.CRASHES, error.code): 1}
        if crashes < self._most_crashes:
            self.report(counted, crashes=crashes, **_QUEUED)
        else:
            counted[counters.JOBS_ENDED, "failed"] = 1
            self.report(counted, crashes=crashes, error=_last(error, crashes), **ended("failed"))

    def publish(self, build: Build, tuning: TuningSummary) -> None:
        """End the job, release it, settle its workloads and cache its artifact, all or none."""
        options, columns = self.job.request.effective_tuning, succeeded(build, tuning)
        with self._database.transaction() as connection:
            self._change(connection, columns | self._unstored_log())
            if self.job.request.release:
                release_job(connection, self.job.id)
            hold(connection, build.files.values())
            # Another job may have had a hit's artifact evicted meanwhile.
            if self.job.cache == "miss" or is_cached(connection, self.job.project, build.key):
                add_build(connection, self.job.project, build)
            for lookup in sorted(build.lookups, key=lambda lookup: lookup.subject.key):
                if effort := lookup.effort(options):
                    add_entry(connection, self.job.project, lookup.subject.settled([effort]))
            counted = {(counters.JOBS_ENDED, "succeeded"): 1, (counters.CACHE, self.job.cache): 1}
            count(connection, {**counted, **self._stage_time(columns)})

    def _unstored_log(self) -> dict[str, Any]:
        lines = (line.model_dump(mode="json") for line in self._log)
        return {} if self._is_log_stored else {"log": list(lines)}

    def _stage_time(self, columns: dict[str, Any]) -> Amounts:
        if columns.get("stage", self._stage) == self._stage:
            return {}
        return counters.stage_time(self._stage, time.monotonic() - self._entered)

    def _change(self, connection: Connection, columns: dict[str, Any]) -> None:
        values = {k: v.model_dump() if isinstance(v, BaseModel) else v for k, v in columns.items()}
        lock_attempt(connection, self.job, **values)


def lock_attempt(connection: Connection, job: JobRow, **values: Any) -> None:
    """Lock the job's row and set `values` in it, if this attempt is still running."""
    held = update(jobs).filter_by(id=job.id, state="running", attempts=job.attempts)
    if connection.execute(held.values(values or {"attempts": job.attempts})).rowcount == 0:
        raise LeaseLost(job.id)


class Leases:
    def __init__(self, database: Database, duration_s: float, attempts: int) -> None:
        self._database = database
        self._duration_s = duration_s
        self._most_crashes = attempts

    def claim(
        self, job_id: str, hardware: Hardware, work_of: WorkOf = lambda _: None
    ) -> Lease | None:
        """Take a job out of turn, if it is queued. One for a worker's CPU gets `hardware`.

        Of jobs with the same work only one runs at a time, so that the others become hits.
        """
        queued = select(jobs).filter_by(id=job_id, state="queued")
        return self._claim(lambda connection: connection.execute(queued).first(), hardware, work_of)

    def claim_next(
        self, queues: Queues, hardware: Hardware, work_of: WorkOf = lambda _: None
    ) -> Lease | None:
        """Take the job whose turn it is, if any is ready."""
        while True:
            with self._database.transaction() as connection:  # An idle worker writes nothing.
                if not has_ready_job(connection, queues):
                    return None
            if lease := self._claim(partial(take_turn, queues=queues), hardware, work_of):
                return lease

    def _claim(
        self, choose: Callable[[Connection], Row[Any] | None], hardware: Hardware, work_of: WorkOf
    ) -> Lease | None:
        """What `choose` writes is undone unless its job is taken."""
        try:
            with self._database.transaction() as connection:
                if (row := choose(connection)) is None:
                    raise _NotTaken
                job = JobRow.model_validate(row)
                if job.hardware is None or (job.hardware.is_local and not job.hardware.gpu):
                    job.hardware = hardware
                waiting = update(jobs).filter_by(id=job.id, state="queued", attempts=job.attempts)
                waiting = waiting.values(work=work_of(job))
                job.state, job.stage, job.attempts = "running", "starting", job.attempts + 1
                taken = waiting.values(
                    **job.model_dump(include={"state", "stage", "attempts", "hardware"}),
                    cores=own_cores().model_dump(),
                    search=None,  # Each attempt searches anew.
                    lease_expires_at=Now() + self._duration_s,
                )
                if connection.execute(taken).rowcount == 0:
                    raise _NotTaken
                if job.attempts == 1:
                    count(connection, counters.stage_time("queued", time.time() - job.created_at))
        except _NotTaken:
            return None
        except exc.IntegrityError:  # An identical job runs. With its `work` set, this one follows.
            with self._database.transaction() as connection:
                connection.execute(waiting)
            return None
        return Lease(self._database, job, self._duration_s, self._most_crashes)

    def keep_waiting(self, job_ids: Collection[str]) -> None:
        """Say that the command which will run these private jobs is still there."""
        waiting = update(jobs).where(jobs.c.id.in_(job_ids), jobs.c.state == "queued")
        with self._database.transaction() as connection:
            connection.execute(waiting.values(lease_expires_at=Now() + self._duration_s))

    def reclaim_expired(self) -> None:
        """Queue again the jobs whose worker has gone silent, or fail those past hope."""
        expiry = func.coalesce(jobs.c.lease_expires_at, jobs.c.created_at + self._duration_s)
        expired = update(jobs).where(expiry < Now()).values(crashes=jobs.c.crashes + 1)
        private = expired.where(jobs.c.state.in_(UNFINISHED), jobs.c.queue == PRIVATE_QUEUE)
        running = expired.where(jobs.c.state == "running")
        hopeless = running.where(jobs.c.crashes + 1 >= self._most_crashes)
        orphaned = JobError(
            code="worker_lost", message="The `tunery compile` that ran it has ended."
        )
        silent = JobError(code="worker_lost", message="Its worker died or froze. See their logs.")
        with self._database.transaction() as connection:
            failed = sum(
                connection.execute(lost.values(error=e.model_dump(), **ended("failed"))).rowcount
                for lost, e in ((private, orphaned), (hopeless, _last(silent, self._most_crashes)))
            )
            lost = failed + connection.execute(running.values(_QUEUED)).rowcount
            counted = {
                (counters.JOBS_ENDED, "failed"): failed,
                (counters.CRASHES, silent.code): lost,
            }
            count(connection, counted)
        is_unfinished = exists().where(jobs.c.id == tallies.c.job, jobs.c.state.in_(UNFINISHED))
        with self._database.transaction() as connection:
            connection.execute(delete(tallies).where(~is_unfinished))
            connection.execute(delete(claims).where(claims.c.expires_at < Now() - self._duration_s))


def _last(error: JobError, crashes: int) -> JobError:
    message = f"The job has broken off {crashes} times. The last time: {error.message}"
    return error.model_copy(update={"message": message}) if crashes > 1 else error
