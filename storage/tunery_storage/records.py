"""The first cache: tuning records, and the efforts at which workloads are settled."""

import time
from collections.abc import Iterable

from sqlalchemy import Connection, func, select

from tunery.records import Effort, History, Record
from tunery_storage import tables
from tunery_storage.database import Database, insert_if_absent


class Records:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, project: str, record: Record) -> None:
        """Keep a record, unless a job beside this one has just measured the same configuration."""
        with self._database.transaction() as connection:
            insert_if_absent(
                connection,
                tables.records,
                project=project,
                key=record.key,
                config=record.config_id,
                seconds=record.seconds,
                document=record.model_dump(mode="json"),
                created_at=time.time(),
            )

    def history(
        self, project: str, keys: Iterable[str], best_only: bool = False
    ) -> dict[str, History]:
        """What the project and the pool know about each workload."""
        with self._database.transaction() as connection:
            return {key: _history(connection, project, key, best_only) for key in keys}


def settle(connection: Connection, project: str, keys: Iterable[str], effort: Effort) -> None:
    for key in keys:
        insert_if_absent(
            connection,
            tables.settlements,
            project=project,
            key=key,
            effort=effort.model_dump_json(),
        )


def _history(connection: Connection, project: str, key: str, best_only: bool) -> History:
    readable = (project, tables.POOL)
    record, settlement = tables.records.c, tables.settlements.c
    wanted = [record.project.in_(readable), record.key == key]
    if best_only:
        fastest = select(func.min(record.seconds)).where(*wanted).correlate(None)
        wanted.append(record.seconds == fastest.scalar_subquery())
    documents = connection.scalars(select(record.document).where(*wanted)).all()
    efforts = connection.scalars(
        select(settlement.effort).where(settlement.project.in_(readable), settlement.key == key)
    )
    return History(
        records=[Record.model_validate(document) for document in documents],
        settled_at=[Effort.model_validate_json(effort) for effort in efforts],
    )
