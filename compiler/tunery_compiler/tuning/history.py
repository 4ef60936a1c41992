"""The record store as the compiler sees it, and the kernels that its records choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tunery.records import History, Record, pick_best
from tunery_compiler.kernels.catalogue import Candidate, templates_for
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.tuning.tasks import Task


class RecordStore(Protocol):
    def history(self, keys: Sequence[str]) -> dict[str, History]:
        """Has an entry for every key."""

    def add(self, record: Record) -> None: ...


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    record: Record | None  # None for a default.


def apply_history_best(tasks: Sequence[Task], store: RecordStore) -> dict[Workload, Choice]:
    """For each workload, the kernel of its best record, or else its default."""
    histories = store.history([task.key for task in tasks])
    return {task.workload: _choose(task, histories[task.key].records) for task in tasks}


def candidate_of(task: Task, record: Record) -> Candidate:
    templates = {template.name: template for template in templates_for(task.workload, task.target)}
    return Candidate(templates[record.template], record.knobs)


def _choose(task: Task, records: list[Record]) -> Choice:
    if best := pick_best(records):
        return Choice(candidate_of(task, best), best)
    failed = {record.config_id for record in records}
    untried = (candidate for candidate in task.candidates if candidate.id not in failed)
    return Choice(next(untried, task.candidates[0]), None)
