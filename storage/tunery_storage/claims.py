"""A worker's trials for a job: the workloads that it has claimed, and the job's tallies.

A claim lasts for one batch of trials, so nobody waits long for it. It is by the workload's key
alone, whatever the project.
"""

import time
from collections.abc import Callable

from sqlalchemy import Connection, case, delete, func, select, update

from tunery_common.cores import LONGEST_TURN_S
from tunery_common.records import Record
from tunery_common.shared_tuning import Tally
from tunery_storage.database import Database, Now, insert_if_absent, upsert_into
from tunery_storage.job_rows import JobRow
from tunery_storage.records import add_measured
from tunery_storage.tables import claims, helpers, tallies

_CLAIM_S = 5.0  # Shorter than a lease: one that lapses too early costs only a repeated trial.
_TURN_S = 1.0  # For a job that has waited, to come and take it.


class Claims:
    def __init__(
        self, database: Database, job: JobRow, holder: str, fence: Callable[[Connection], None]
    ) -> None:
        """`fence` locks the job's row, and raises if the holder has lost its lease."""
        self._database, self._job, self._holder = database, job, holder
        self.fence = fence
        self._progressed = time.monotonic()

    def take(self, key: str, is_waiting: bool = False) -> bool:
        """False if another has it. If this job `is_waiting`, it then gets the next turn."""
        job, holder, self._progressed = self._job.id, self._holder, time.monotonic()
        ours = {"job": job, "holder": holder, "expires_at": Now() + _CLAIM_S}
        is_our_turn = claims.c.holder.is_(None) & (claims.c.job == job)
        is_free = (claims.c.expires_at < Now()) | (claims.c.holder == holder) | is_our_turn
        wanted_by = case((claims.c.wanted_by != job, claims.c.wanted_by))
        claim = update(claims).filter_by(key=key)
        with self._database.transaction() as connection:
            self.fence(connection)
            insert_if_absent(connection, claims, key=key, job=job, expires_at=0)
            if connection.execute(
                claim.where(is_free).values(**ours, wanted_by=wanted_by)
            ).rowcount:
                return True
            if is_waiting:
                theirs = claim.where(claims.c.job != job, claims.c.wanted_by.is_(None))
                connection.execute(theirs.values(wanted_by=job))
            return False

    def renew(self, connection: Connection) -> None:
        """Not those of a compiler that hangs, though its worker is well."""
        if time.monotonic() - self._progressed < LONGEST_TURN_S:
            held = update(claims).filter_by(holder=self._holder)
            connection.execute(held.values(expires_at=Now() + _CLAIM_S))

    def release(self) -> None:
        """It needs no lease."""
        wanted = (
            update(claims).filter_by(holder=self._holder).where(claims.c.wanted_by.is_not(None))
        )
        turn = {"job": claims.c.wanted_by, "holder": None, "wanted_by": None}
        with self._database.transaction() as connection:
            connection.execute(wanted.values(**turn, expires_at=Now() + _TURN_S))
            connection.execute(delete(claims).filter_by(holder=self._holder))

    def tallies(self) -> dict[str, Tally]:
        with self._database.transaction() as connection:
            return self._tallies(connection)

    def helpers(self) -> int:
        ours = select(func.count()).select_from(helpers)
        ours = ours.filter_by(job=self._job.id, attempt=self._job.attempts)
        with self._database.transaction() as connection:
            return connection.scalar(ours.where(helpers.c.expires_at > Now())) or 0

    def add_trial(self, record: Record, is_gain: bool) -> None:
        """Store and count it, unless other workers have made the job's last trial meanwhile."""
        limit, self._progressed = self._job.request.tuning.trials, time.monotonic()
        with self._database.transaction() as connection:
            self.fence(connection)
            found = self._tallies(connection)
            if limit is not None and sum(tally.trials for tally in found.values()) >= limit:
                return
            if add_measured(connection, self._job.project, record) == "unchanged":
                return  # It was sent twice.
            tally = found.get(record.key, Tally()).after(is_gain).model_dump()
            row = upsert_into(connection, tallies).values(job=self._job.id, key=record.key, **tally)
            connection.execute(row.on_conflict_do_update(index_elements=["job", "key"], set_=tally))

    def _tallies(self, connection: Connection) -> dict[str, Tally]:
        rows = connection.execute(select(tallies).filter_by(job=self._job.id))
        return {row.key: Tally(trials=row.trials, without_gain=row.without_gain) for row in rows}
