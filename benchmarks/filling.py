"""Grows a store's tables with copies of the rows that it has, as years of use would."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Table, func, insert, select

from tunery_common.keys import json_digest
from tunery_common.records import PLAN, workload_key
from tunery_storage import tables
from tunery_storage.database import Database

RECORDS_PER_JOB, _JOBS_PER_BUILD, _RECORDS_PER_WORKLOAD = 10, 10, 20
_ROWS_AT_ONCE = 5000

_Row = dict[str, Any]


def fill(database: Database, jobs: int) -> list[str]:
    """Add so many jobs, older than the others but of their project and target. Returns the ids."""
    job = _first(database, tables.jobs, tables.jobs.c.state == "succeeded")
    ids = [uuid.uuid4().hex for _ in range(jobs)]
    copies = (
        job
        | {
            "id": each,
            "idempotency_key": each,
            "is_news": None,
            "created_at": job["created_at"] - age,
        }
        for age, each in enumerate(ids, 1)
    )
    _insert(database, tables.jobs, copies)
    build, blob = _first(database, tables.builds), _first(database, tables.blobs)
    del build["id"]
    names = [json_digest(each) for each in ids[::_JOBS_PER_BUILD]]
    _insert(database, tables.builds, (build | {"key": name} for name in names))
    _insert(database, tables.blobs, (blob | {"sha256": name} for name in names))
    _add_records(database, ids[: jobs * RECORDS_PER_JOB // _RECORDS_PER_WORKLOAD])
    return ids


def count_rows(database: Database, table: Table) -> int:
    with database.transaction() as connection:
        return connection.scalar(select(func.count()).select_from(table)) or 0


def _add_records(database: Database, names: list[str]) -> None:
    is_kernel = ~tables.records.c.key.startswith(PLAN)
    record = _first(database, tables.records, is_kernel, tables.records.c.seconds.is_not(None))
    workload = _first(database, tables.workloads, tables.workloads.c.key == record["key"])
    settlement = _first(database, tables.settlements, tables.settlements.c.key == record["key"])
    known = workload["document"]
    others = [known["workload"] | {"copy": name} for name in names]
    subjects = [
        {"key": workload_key(each, known["target"], known["versions"]), "workload": each}
        for each in others
    ]

    def copies(row: _Row) -> Iterator[_Row]:
        return (row | {"key": s["key"], "document": row["document"] | s} for s in subjects)

    _insert(database, tables.workloads, copies(workload))
    _insert(database, tables.settlements, (settlement | {"key": s["key"]} for s in subjects))
    records = (
        copy | {"config": f"{record['config']}{number}", "seconds": record["seconds"] + number}
        for copy in copies(record)
        for number in range(_RECORDS_PER_WORKLOAD)
    )
    _insert(database, tables.records, records)


def _first(database: Database, table: Table, *conditions: Any) -> _Row:
    with database.transaction() as connection:
        return dict(connection.execute(select(table).where(*conditions).limit(1)).mappings().one())


def _insert(database: Database, table: Table, rows: Iterable[_Row]) -> None:
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        with database.transaction() as connection:
            connection.execute(insert(table), some)
