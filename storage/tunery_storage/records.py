"""The first cache, as jobs use it: tuning records, and the efforts that have settled workloads."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from sqlalchemy import Connection, func, or_, select, tuple_, update

from tunery_common.keys import json_digest
from tunery_common.records import (
    PLAN,
    Effort,
    Entry,
    History,
    Lookup,
    Record,
    strongest,
    workload_digest,
)
from tunery_storage import counters, tables
from tunery_storage.database import Database, insert_if_absent

Change = Literal["added", "replaced", "unchanged"]

_LONGEST_CONFIG = 2000
_MOST_SIMILAR = 4  # For each key. The very fastest may not exist on other hardware.

_record, _workload, _settlement = tables.records.c, tables.workloads.c, tables.settlements.c
_SAME_WORKLOAD = (_workload.project == _record.project) & (_workload.key == _record.key)


class Records:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, project: str, record: Record, fence: Callable[[Connection], None] = lambda _: None
    ) -> None:
        with self._database.transaction() as connection:
            fence(connection)
            add_measured(connection, project, record)

    def history(self, project: str, keys: Iterable[str]) -> dict[str, History]:
        """What the project and the pool know about each workload."""
        readable = (project, tables.POOL)
        with self._database.transaction() as connection:
            return read_histories(connection, readable, keys)

    def best(self, project: str, lookups: Sequence[Lookup]) -> dict[str, History]:
        """The same, with only the fastest of the records that were not passed over."""
        readable = (project, tables.POOL)
        histories = {lookup.subject.key: History() for lookup in lookups}
        passed_over = [(x.subject.key, as_stored(c)) for x in lookups for c in x.passed_over]
        usable = [_record.project.in_(readable), _record.key.in_(histories)]
        if passed_over:
            usable.append(tuple_(_record.key, _record.config).not_in(passed_over))
        least = select(_record.key, func.min(_record.seconds).label("seconds")).where(*usable)
        fastest = least.group_by(_record.key).subquery()
        is_fastest = (_record.key == fastest.c.key) & (_record.seconds == fastest.c.seconds)
        records = select(_record.key, _record.document).join(fastest, is_fastest).where(*usable)
        with self._database.transaction() as connection:
            for key, document in connection.execute(records):
                histories[key].records.append(Record.model_validate(document))
            _add_efforts(connection, readable, histories)
        return histories

    def related(
        self, project: str, target: dict[str, Any], templates: Sequence[str], limit: int
    ) -> list[Record]:
        """The newest timed records of these templates on a target, whatever their workload."""
        query = (
            select(_record.document)
            .join_from(tables.workloads, tables.records, _SAME_WORKLOAD)
            .where(
                _workload.project.in_((project, tables.POOL)),
                _workload.target == json_digest(target),
                _record.seconds.is_not(None),
                or_(*(_record.config.startswith(f"{t}:", autoescape=True) for t in templates)),
            )
            .order_by(_record.created_at.desc())
            .limit(limit)
        )
        with self._database.transaction() as connection:
            return [Record.model_validate(document) for document in connection.scalars(query)]

    def similar(self, project: str, digests: Sequence[str]) -> list[Record]:
        """The fastest few records of these workloads, on each kind of hardware."""
        rank = func.row_number().over(partition_by=_record.key, order_by=_record.seconds)
        ranked = (
            select(_record.document, rank.label("rank"))
            .join_from(tables.workloads, tables.records, _SAME_WORKLOAD)
            .where(
                _workload.project.in_((project, tables.POOL)),
                _workload.digest.in_(digests),
                _record.seconds.is_not(None),
            )
            .subquery()
        )
        query = select(ranked.c.document).where(ranked.c.rank <= _MOST_SIMILAR)
        with self._database.transaction() as connection:
            return [Record.model_validate(document) for document in connection.scalars(query)]


def as_stored(config_id: str) -> str:
    """It is part of an index, whose entries PostgreSQL keeps short."""
    if len(config_id) <= _LONGEST_CONFIG:
        return config_id
    return f"{config_id.partition(':')[0]}:{json_digest(config_id)}"


def add_measured(connection: Connection, project: str, record: Record) -> Change | None:
    """Store what a job has measured, and count it in the metrics."""
    change = add_entry(connection, project, record)
    if record.template != PLAN:
        counters.count(connection, {(counters.TRIALS, record.status): 1})
    return change


def add_entry(connection: Connection, project: str, entry: Entry) -> Change | None:
    """Store what a line says. For a record, returns what became of it."""
    place = {"project": project, "key": entry.key}
    insert_if_absent(
        connection,
        tables.workloads,
        **place,
        operator=entry.operator,
        target=json_digest(entry.target),
        digest=workload_digest(entry.workload),
        cpu=entry.target["cpu"],
        threads=entry.target["threads"],
        document=entry.subject.model_dump(mode="json"),
        updated_at=time.time(),
    )
    for effort in entry.settled_at:
        insert_if_absent(connection, tables.settlements, **place, effort=effort.model_dump_json())
    if not isinstance(entry, Record):
        return None
    change = _merge(connection, place | {"config": as_stored(entry.config_id)}, entry.settled([]))
    if change != "unchanged":
        connection.execute(
            update(tables.workloads).filter_by(**place).values(updated_at=time.time())
        )
    return change


def _merge(connection: Connection, place: dict[str, str], record: Record) -> Change:
    document = record.model_dump(mode="json")
    columns = {"seconds": record.seconds, "document": document, "created_at": time.time()}
    if insert_if_absent(connection, tables.records, **place, **columns):
        return "added"
    stored = connection.scalar(select(_record.document).filter_by(**place).with_for_update())
    if not record.supersedes(Record.model_validate(stored)):
        return "unchanged"
    connection.execute(update(tables.records).filter_by(**place).values(columns))
    return "replaced"


def read_histories(
    connection: Connection, projects: Sequence[str], keys: Iterable[str]
) -> dict[str, History]:
    histories = {key: History() for key in keys}
    records = select(_record.key, _record.document).where(
        _record.project.in_(projects), _record.key.in_(histories)
    )
    for key, document in connection.execute(records.order_by(_record.key, _record.config)):
        histories[key].records.append(Record.model_validate(document))
    for history in histories.values():
        history.records = strongest(history.records)
    _add_efforts(connection, projects, histories)
    return histories


def _add_efforts(
    connection: Connection, projects: Sequence[str], histories: dict[str, History]
) -> None:
    efforts = select(_settlement.key, _settlement.effort).where(
        _settlement.project.in_(projects), _settlement.key.in_(histories)
    )
    for key, effort in connection.execute(efforts.order_by(_settlement.key, _settlement.effort)):
        histories[key].settled_at.append(Effort.model_validate_json(effort))
