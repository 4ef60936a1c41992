"""The outbox of webhooks.

Whatever ends a job or moves a release marks that as news in the same statement. The mark becomes
a delivery for each endpoint, which stays until that endpoint has taken it. So no crash loses one.
"""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Table, delete, func, insert, select, update

from tunery.documents.releases import Move
from tunery_storage.database import Database, Now
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import PRIVATE_QUEUE
from tunery_storage.tables import deliveries, jobs, release_moves

_ROWS_AT_ONCE = 100

_Endpoints = Callable[[str], Collection[str]]  # Those that want to hear of a project.

_delivery = deliveries.c


class Delivery(NamedTuple):
    endpoint: str
    id: str
    body: str
    tries: int  # With this one.
    age_s: float


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def enqueue_news(self, endpoints_of: _Endpoints) -> None:
        self._enqueue(jobs, jobs.c.finished_at, _job_event, endpoints_of)
        self._enqueue(release_moves, release_moves.c.moved_at, _move_event, endpoints_of)

    def _enqueue(
        self,
        table: Table,
        time: ColumnElement[float],
        event_of: Callable[[Row[Any]], str | None],
        endpoints_of: _Endpoints,
    ) -> None:
        news = table.c.is_news.is_not(None)
        oldest = select(table.c.id).where(news).order_by(time).limit(_ROWS_AT_ONCE)
        while True:
            with self._database.transaction() as connection:
                ids = connection.scalars(oldest).all()
            if not ids:
                return
            taken = update(table).where(news, table.c.id.in_(ids)).values(is_news=None)
            with self._database.transaction() as connection:
                for row in connection.execute(taken.returning(table)).all():
                    if (endpoints := endpoints_of(row.project)) and (body := event_of(row)):
                        message = {"id": f"msg_{row.id}", "body": body}
                        times = {"tries": 0, "created_at": Now(), "due_at": Now()}
                        connection.execute(
                            insert(deliveries).values(**message, **times),
                            [{"endpoint": endpoint} for endpoint in endpoints],
                        )

    def claim(self, endpoint: str, for_s: float) -> Delivery | None:
        """The one that is longest due. If its sender dies, it is due again after `for_s`."""
        due = select(deliveries, (Now() - _delivery.created_at).label("age_s"))
        due = due.where(_delivery.endpoint == endpoint, _delivery.due_at <= Now())
        with self._database.transaction() as connection:
            row = connection.execute(due.order_by(_delivery.due_at).limit(1)).first()
        if row is None:
            return None
        unclaimed = update(deliveries).filter_by(endpoint=endpoint, id=row.id, tries=row.tries)
        with self._database.transaction() as connection:
            claim = unclaimed.values(tries=row.tries + 1, due_at=Now() + for_s)
            is_ours = connection.execute(claim).rowcount > 0
        return Delivery(endpoint, row.id, row.body, row.tries + 1, row.age_s) if is_ours else None

    def postpone(self, delivery: Delivery, by_s: float) -> None:
        row = update(deliveries).filter_by(endpoint=delivery.endpoint, id=delivery.id)
        with self._database.transaction() as connection:
            connection.execute(row.values(due_at=Now() + by_s))

    def finish(self, delivery: Delivery) -> None:
        row = delete(deliveries).filter_by(endpoint=delivery.endpoint, id=delivery.id)
        with self._database.transaction() as connection:
            connection.execute(row)

    def forget_others(self, endpoints: Collection[str], older_than_s: float) -> None:
        """Those of endpoints that the operator has removed."""
        is_old = _delivery.created_at < Now() - older_than_s
        with self._database.transaction() as connection:
            connection.execute(
                delete(deliveries).where(is_old, _delivery.endpoint.not_in(endpoints))
            )

    def waiting(self) -> dict[str, int]:
        """By endpoint."""
        query = select(_delivery.endpoint, func.count()).group_by(_delivery.endpoint)
        with self._database.transaction() as connection:
            return {row[0]: row[1] for row in connection.execute(query)}


def _job_event(row: Row[Any]) -> str | None:
    if row.queue == PRIVATE_QUEUE:
        return None
    job = json.loads(JobRow.model_validate(row).public().model_dump_json())
    return _body(f"job.{row.state}", job["finished_at"], job, row.project)


def _move_event(row: Row[Any]) -> str:
    move = Move.model_validate(row._mapping).model_dump(mode="json", exclude={"is_pruned"})
    return _body(f"release.{row.action}", move["moved_at"], move, row.project)


def _body(kind: str, timestamp: str, data: dict[str, Any], project: str) -> str:
    return json.dumps({"type": kind, "timestamp": timestamp, "data": data | {"project": project}})
