"""The order in which queued jobs start: projects take turns, and a project's oldest job goes first.

The next turn is that of the project whose last one is longest ago. Workers that serve the same
queues share a count of turns, and other workers have their own. So the turns that a project gets
on one kind of hardware cost it none on another.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row, exists, func, select

from tunery_storage.database import Database, upsert_into
from tunery_storage.tables import jobs, turns

Queues = Collection[str]  # Those that a worker serves.

_EVERYONE = "*"  # Stands in for a project, on the row that has the last turn's number.
_IS_QUEUED = jobs.c.state == "queued"
_OLDEST_FIRST = jobs.c.created_at, jobs.c.id
_other = jobs.alias()
_FOLLOWS = exists().where(_other.c.state == "running", _other.c.work == jobs.c.work)


def has_ready_job(connection: Connection, queues: Queues) -> bool:
    return connection.scalar(select(jobs.c.id).where(_is_ready(queues)).limit(1)) is not None


def take_turn(connection: Connection, queues: Queues) -> Row[Any] | None:
    """The job whose turn it is. The turn counts if the transaction commits.

    Until then, other workers with these queues wait, so that no two are given the same turn.
    """
    name = _name_of(queues)
    number = _store(connection, name, _EVERYONE, 1, turns.c.number + 1)
    heads = select(jobs.c.project, func.min(jobs.c.created_at).label("since"))
    waiting = heads.where(_is_ready(queues)).group_by(jobs.c.project).subquery()
    last = (turns.c.queues == name) & (turns.c.project == waiting.c.project)
    projects = select(waiting.c.project, func.coalesce(turns.c.number, 0), waiting.c.since)
    found = connection.execute(projects.outerjoin(turns, last)).all()
    if not found:
        return None
    project = min(found, key=lambda row: _rank(*row)).project
    _store(connection, name, project, number, number)
    own = select(jobs.c.id).where(_is_ready(queues), jobs.c.project == project)
    oldest = connection.scalar(own.order_by(*_OLDEST_FIRST).limit(1))
    return connection.execute(select(jobs).filter_by(id=oldest, state="queued")).first()


class Line:
    """The queued jobs at one moment, as one project may see them: of the others, only counts."""

    def __init__(self, database: Database, project: str) -> None:
        group = jobs.c.queue, jobs.c.project
        sizes = select(*group, func.count(), func.min(jobs.c.created_at)).where(_IS_QUEUED)
        own = select(jobs.c.id, jobs.c.queue).where(_IS_QUEUED, jobs.c.project == project)
        is_waiting = turns.c.project.in_(select(jobs.c.project).where(_IS_QUEUED))
        with database.transaction() as connection:
            own_rows = connection.execute(own.order_by(*_OLDEST_FIRST))
            self.queue_of: dict[str, str] = {row.id: row.queue for row in own_rows}
            self._sizes = connection.execute(sizes.group_by(*group)).all()
            last = connection.execute(select(turns).where(is_waiting))
            self._turns = {(row.queues, row.project): row.number for row in last}
        self._project = project

    def places(self, queues: Queues, job_ids: Collection[str]) -> dict[str, int]:
        """From 1: the order in which workers with these queues would take those of the jobs."""
        counts, since = Counter[str](), defaultdict[str, float](lambda: float("inf"))
        for queue, project, count, oldest in self._sizes:
            if queue in queues:
                counts[project] += count
                since[project] = min(since[project], oldest)

        def rank(project: str) -> tuple[int, float, str]:
            return _rank(project, self._turns.get((_name_of(queues), project), 0), since[project])

        ours = rank(self._project)
        others = [(n, rank(p) < ours) for p, n in counts.items() if p != self._project]
        own = (job_id for job_id, queue in self.queue_of.items() if queue in queues)
        # Before a project's nth job, each other has had n turns, or n - 1 if it comes later.
        return {
            job_id: ahead + 1 + sum(min(count, ahead + is_first) for count, is_first in others)
            for ahead, job_id in enumerate(own)
            if job_id in job_ids
        }


def _rank(project: str, last_turn: int, waiting_since: float) -> tuple[int, float, str]:
    return last_turn, waiting_since, project


def _is_ready(queues: Queues) -> Any:
    """A job that follows an identical one lets the others pass until that has ended."""
    return _IS_QUEUED & jobs.c.queue.in_(queues) & ~_FOLLOWS


def _name_of(queues: Queues) -> str:
    return " ".join(sorted(queues))


def _store(connection: Connection, name: str, project: str, first: int, later: Any) -> int:
    row = upsert_into(connection, turns).values(queues=name, project=project, number=first)
    row = row.on_conflict_do_update(index_elements=["queues", "project"], set_={"number": later})
    return int(connection.execute(row.returning(turns.c.number)).scalar_one())
