"""A project's records as its people handle them: listed, exported, imported and pruned."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import delete, select

from tunery.documents.records import (
    BestRecord,
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordFilter,
    RecordPage,
    RecordPageRequest,
    WorkloadRecords,
)
from tunery_common.records import PLAN, Entry, History, Record, fastest_first, pick_best
from tunery_storage import tables
from tunery_storage.database import Database
from tunery_storage.records import add_entry, as_stored, read_histories

# For each transaction. Long ones would hold up the jobs that run meanwhile.
_WORKLOADS_AT_ONCE, _LISTED_AT_ONCE, _LINES_AT_ONCE = 20, 101, 200

_workload = tables.workloads.c

Used = set[tuple[str, str]]  # Keys and configurations.


@dataclass(frozen=True)
class _Stored:
    subject: Entry
    history: History
    updated_at: float


class RecordAdmin:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self, project: str, request: RecordPageRequest) -> RecordPage:
        walk = self._walk(project, request, request.after, min(request.limit + 1, _LISTED_AT_ONCE))
        found = list(itertools.islice(walk, request.limit + 1))
        shown = list(map(_summary, found[: request.limit]))
        return RecordPage(workloads=shown, next=shown[-1].key if found[request.limit :] else None)

    def export(self, project: str, request: ExportRequest) -> Iterator[Entry]:
        """A workload's first line also has its efforts, and is a bare entry if it has no record."""
        used = self._used_by_plans(project) if request.best else set()
        for stored in self._walk(project, request):
            records = stored.history.records
            if request.best:
                records = _needed(records, fastest_first(_current(records))[:1], used)
            efforts = stored.history.settled_at
            if records or efforts:
                yield (records[0] if records else stored.subject).settled(efforts)
                yield from records[1:]

    def merge(self, project: str, entries: Iterable[Entry]) -> Imported:
        """Merging twice changes nothing, so one that was cut short can be repeated."""
        changes, remaining = Counter[str](), iter(entries)
        while some := list(itertools.islice(remaining, _LINES_AT_ONCE)):
            some.sort(key=lambda entry: entry.key)  # Rows locked in one order cannot deadlock.
            with self._database.transaction() as connection:
                changes.update(filter(None, [add_entry(connection, project, e) for e in some]))
        return Imported(**changes)

    def prune(self, project: str, request: PruneRequest) -> Pruned:
        used, result = self._used_by_plans(project), Pruned()
        newest = time.time() - (request.older_than_s or 0)
        for stored in self._walk(project, request):
            if stored.updated_at > newest:
                continue
            records = stored.history.records
            kept = _needed(records, _fastest_by_template(records, request.keep), used)
            spare = {r.config_id for r in records} - {r.config_id for r in kept if request.keep}
            result.removed += len(spare)
            result.kept += len(records) - len(spare)
            if not request.dry_run:
                self._remove(project, stored.subject.key, spare if request.keep else None)
        return result

    def _remove(self, project: str, key: str, configs: set[str] | None) -> None:
        """With None, all that is known of the workload."""
        with self._database.transaction() as connection:
            if configs is None:
                for table in (tables.records, tables.settlements, tables.workloads):
                    connection.execute(delete(table).filter_by(project=project, key=key))
            for config in configs or ():
                place = {"project": project, "key": key, "config": as_stored(config)}
                connection.execute(delete(tables.records).filter_by(**place))

    def _used_by_plans(self, project: str) -> Used:
        plans = self._walk(project, RecordFilter(operator=PLAN))
        best = filter(None, (pick_best(stored.history.records) for stored in plans))
        return {(swap.key, swap.use) for plan in best for swap in plan.swaps}

    def _walk(
        self, project: str, wanted: RecordFilter, after: str = "", at_once: int = _WORKLOADS_AT_ONCE
    ) -> Iterator[_Stored]:
        query = select(tables.workloads).where(_workload.project == project, *_conditions(wanted))
        query = query.order_by(_workload.key).limit(at_once)
        while True:
            with self._database.transaction() as connection:
                rows = connection.execute(query.where(_workload.key > after)).all()
                histories = read_histories(connection, [project], [row.key for row in rows])
            found = [
                _Stored(Entry.model_validate(row.document), histories[row.key], row.updated_at)
                for row in rows
            ]
            if not found:
                return
            yield from found
            after = found[-1].subject.key


def _conditions(wanted: RecordFilter) -> Iterator[Any]:
    if wanted.cpu is not None:
        yield _workload.cpu.icontains(wanted.cpu, autoescape=True)
    if wanted.threads is not None:
        yield _workload.threads == wanted.threads
    if wanted.operator is not None:
        yield _workload.operator == wanted.operator
    if wanted.key is not None:
        yield _workload.key.startswith(wanted.key, autoescape=True)


def _current(records: list[Record]) -> list[Record]:
    """Without those of a template's earlier versions."""
    newest = {r.template: r.template_version for r in sorted(records, key=_version)}
    return [record for record in records if record.template_version == newest[record.template]]


def _version(record: Record) -> int:
    return record.template_version


def _fastest_by_template(records: list[Record], count: int) -> list[Record]:
    """Only a worker knows which templates it has, so each keeps its own fastest."""
    by_template = defaultdict(list)
    for record in fastest_first(records):
        by_template[record.template_id].append(record)
    return [record for group in by_template.values() for record in group[:count]]


def _needed(records: list[Record], fastest: list[Record], used: Used) -> list[Record]:
    """With none that works, the failures stay: a build must avoid those defaults."""
    if not fastest:
        return [record for record in records if record.status != "ok"]
    return fastest + [r for r in records if (r.key, r.config_id) in used and r not in fastest]


def _summary(stored: _Stored) -> WorkloadRecords:
    subject, records = stored.subject, stored.history.records
    best = pick_best(_current(records))
    return WorkloadRecords(
        key=subject.key,
        operator=subject.operator,
        workload=subject.workload,
        cpu=subject.target["cpu"],
        threads=subject.target["threads"],
        versions=subject.versions,
        records=len(records),
        failed=sum(record.status != "ok" for record in records),
        settled=bool(stored.history.settled_at),
        best=BestRecord.model_validate(best, from_attributes=True) if best else None,
        updated_at=datetime.fromtimestamp(stored.updated_at, UTC),
    )
