"""The kernels that were best on similar hardware, which are the first to try on this."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunery_common.record_files import read_entries
from tunery_common.records import Entry, Record, fastest_first, workload_digest
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.tasks import Task

SHIPPED = Path(__file__).with_name("records") / "shipped.jsonl"

_MOST_PER_WORKLOAD = 3


def similar_candidates(tasks: Sequence[Task], store: RecordStore) -> dict[Task, list[Candidate]]:
    """Only the candidates are taken. Their times say nothing about this machine."""
    if not tasks:
        return {}
    digests = {task: workload_digest(task.subject.workload) for task in tasks}
    found: dict[str, list[Record]] = defaultdict(list)
    for record in store.similar(list(digests.values())):
        found[workload_digest(record.workload)].append(record)
    shipped = _shipped(SHIPPED)
    return {
        # The store's records for this very hardware have had their trials.
        task: _nearest(task, [r for r in found[d] if r.key != task.key] + shipped.get(d, []))
        for task, d in digests.items()
    }


def _nearest(task: Task, records: list[Record]) -> list[Candidate]:
    """Of each kind of hardware, the fastest that exists here."""
    best: dict[str, Candidate] = {}
    ours = task.subject
    for record in sorted(fastest_first(records), key=lambda record: _distance(record, ours)):
        is_wanted = record.key not in best and record.target.get("gpu") == ours.target.get("gpu")
        if is_wanted and (candidate := task.candidate_of(record)):
            best[record.key] = candidate
    return list(dict.fromkeys(best.values()))[:_MOST_PER_WORKLOAD]


def _distance(theirs: Entry, ours: Entry) -> tuple[float, ...]:
    """What matters most to a kernel comes first."""

    def differs(*names: str) -> bool:
        return any(theirs.target.get(name) != ours.target.get(name) for name in names)

    def ratio(name: str) -> float:
        return abs(_logarithm(theirs.target.get(name)) - _logarithm(ours.target.get(name)))

    return (
        differs("triple"),
        differs("level", "arch"),
        differs("extensions"),
        ratio("threads"),
        ratio("l2_bytes"),
        differs("cpu"),
        theirs.versions != ours.versions,
    )


def _logarithm(value: Any) -> float:
    """An imported record may hold anything."""
    return math.log(value) if isinstance(value, int | float) and value > 0 else 0


@functools.cache
def _shipped(path: Path) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for entry in read_entries(path):
        if isinstance(entry, Record):
            found.setdefault(workload_digest(entry.workload), []).append(entry)
    return found
