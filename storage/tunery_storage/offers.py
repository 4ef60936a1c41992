"""Running jobs that offer their workloads, and the leases of the workers that help them."""

import uuid
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, delete, exists, func, insert, select, update

from tunery_common.cores import CoreSet
from tunery_common.hardware import Hardware
from tunery_common.shared_tuning import OfferedWorkload
from tunery_storage.claims import Claims
from tunery_storage.database import Database, Now
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import LeaseLost, lock_attempt
from tunery_storage.tables import helpers, jobs, offers
from tunery_storage.workers import Host

_EARLY_HELPERS = 3  # They start before anyone knows whether the model has work for them.
_LONGEST_LEASE_S = 10.0  # A helper has little to lose, and a dead one keeps another out.

_IS_RUNNING = jobs.c.state == "running"
_IS_OFFERED = _IS_RUNNING & (jobs.c.id == offers.c.job) & (jobs.c.attempts == offers.c.attempt)
_IS_HELPED = _IS_RUNNING & (jobs.c.id == helpers.c.job) & (jobs.c.attempts == helpers.c.attempt)
_IS_LIVE = (helpers.c.expires_at > Now()) & exists().where(_IS_HELPED)


class HelperLease:
    """It ends with the job's attempt, and when the job withdraws its offer."""

    def __init__(
        self, database: Database, job: JobRow, hardware: Hardware, cores: CoreSet, duration_s: float
    ) -> None:
        self.id, self.job, self.hardware, self.duration_s = (
            uuid.uuid4().hex,
            job,
            hardware,
            duration_s,
        )
        self._database, self._cores = database, cores
        self.claims = Claims(database, job, self.id, self._fence)

    def workloads(self) -> list[OfferedWorkload] | None:
        """None until the job has imported its model."""
        query = select(offers.c.workloads).filter_by(job=self.job.id, attempt=self.job.attempts)
        with self._database.transaction() as connection:
            found = connection.scalar(query)
        return None if found is None else list(map(OfferedWorkload.model_validate, found))

    def renew(self) -> None:
        """It also ends if a job has started on its cores, which would have to take turns."""
        held = update(helpers).filter_by(id=self.id).where(exists().where(_IS_HELPED))
        with self._database.transaction() as connection:
            is_held = connection.execute(held.values(expires_at=Now() + self.duration_s)).rowcount
            if not is_held or any(map(self._cores.overlaps, _cores_of_jobs(connection))):
                raise LeaseLost(self.job.id)
            self.claims.renew(connection)

    def end(self) -> None:
        self.claims.release()
        with self._database.transaction() as connection:
            connection.execute(delete(helpers).filter_by(id=self.id))

    def _fence(self, connection: Connection) -> None:
        lock_attempt(connection, self.job)
        if not connection.scalar(select(helpers.c.id).filter_by(id=self.id)):
            raise LeaseLost(self.job.id)


class Offers:
    def __init__(self, database: Database, lease_s: float) -> None:
        self._database = database
        self._duration_s = min(lease_s, _LONGEST_LEASE_S)

    def make(
        self,
        job: JobRow,
        compiler: str,
        workloads: Sequence[OfferedWorkload] | None = None,
        most_helpers: int = _EARLY_HELPERS,
    ) -> None:
        """With no `workloads` yet, it lets helpers load their compilers."""
        listed = None if workloads is None else [each.model_dump() for each in workloads]
        offer = {"attempt": job.attempts, "compiler": compiler, "most_helpers": most_helpers}
        with self._database.transaction() as connection:
            lock_attempt(connection, job)
            connection.execute(delete(offers).filter_by(job=job.id))
            connection.execute(insert(offers).values(job=job.id, workloads=listed, **offer))

    def withdraw(self, job: JobRow) -> int:
        """It ends its helpers' leases, and returns how many there were."""
        with self._database.transaction() as connection:
            lock_attempt(connection, job)
            count = connection.scalar(select(func.count()).where(helpers.c.job == job.id, _IS_LIVE))
            for table in (offers, helpers):
                connection.execute(delete(table).filter_by(job=job.id))
        return count or 0

    def join(
        self, host: Host, cores: CoreSet, but: Collection[tuple[str, int]] = ()
    ) -> HelperLease | None:
        """Help the job that has the fewest helpers. `but` are jobs' ids with their attempts."""
        count = (
            select(func.count()).where(helpers.c.job == offers.c.job, _IS_LIVE).scalar_subquery()
        )
        wanting = (
            select(jobs)
            .join(offers, _IS_OFFERED)
            .where(offers.c.compiler == host.compiler, count < offers.c.most_helpers)
        )
        with self._database.transaction() as connection:
            rows = connection.execute(wanting.order_by(count, jobs.c.created_at)).all()
        for row in rows:
            job = JobRow.model_validate(row)
            if (job.id, job.attempts) in but or not (hardware := _like(job, host)):
                continue
            lease = HelperLease(self._database, job, hardware, cores, self._duration_s)
            with self._database.transaction() as connection:
                if _would_disturb(connection, hardware, cores):
                    continue
                try:
                    lock_attempt(connection, job)
                except LeaseLost:
                    continue
                # Again, since others may have joined while this waited for the lock.
                is_wanted = connection.execute(wanting.where(jobs.c.id == job.id)).first()
                if is_wanted and not _would_disturb(connection, hardware, cores):
                    place = {"job": job.id, "attempt": job.attempts, "cores": cores.model_dump()}
                    until = Now() + self._duration_s
                    connection.execute(
                        insert(helpers).values(id=lease.id, expires_at=until, **place)
                    )
                    return lease
        return None

    def remove_ended(self) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(offers).where(~exists().where(_IS_OFFERED)))
            connection.execute(delete(helpers).where(~_IS_LIVE))


def _like(job: JobRow, host: Host) -> Hardware | None:
    """The hardware of this host's on which a trial gives the same record as on the job's."""
    if not (job.hardware and job.threads) or job.request.tuning.tuner not in host.tuners:
        return None
    wanted = job.hardware.identity(job.threads, uses_extensions=True)
    alike = (h for h in host.offers if h.identity(job.threads, uses_extensions=True) == wanted)
    return next(alike, None)


def _would_disturb(connection: Connection, hardware: Hardware, cores: CoreSet) -> bool:
    """Workers that share a core take turns, and those on one machine may share its GPU."""
    helping = connection.scalars(select(helpers.c.cores).where(_IS_LIVE))
    busy = [*map(CoreSet.model_validate, helping), *_cores_of_jobs(connection)]
    return any(b.machine == cores.machine if hardware.gpu else cores.overlaps(b) for b in busy)


def _cores_of_jobs(connection: Connection) -> list[CoreSet]:
    found = connection.scalars(select(jobs.c.cores).where(_IS_RUNNING))
    return [CoreSet.model_validate(each) for each in found if each]
