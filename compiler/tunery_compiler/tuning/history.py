"""The record store as the compiler sees it, and the kernels that its records choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tunery.records import History, Record, Swap, pick_best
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


def apply_history_best(
    tasks: Sequence[Task], store: RecordStore, plan_key: str | None = None
) -> dict[Workload, Choice]:
    """For each workload, the kernel that the plan names, else its best record, else its default."""
    return choose(tasks, read_histories(tasks, store, plan_key), plan_key)


def read_histories(
    tasks: Sequence[Task], store: RecordStore, plan_key: str | None
) -> dict[str, History]:
    """All that `choose` needs."""
    return store.history(([plan_key] if plan_key else []) + [task.key for task in tasks])


def choose(
    tasks: Sequence[Task], histories: Mapping[str, History], plan_key: str | None
) -> dict[Workload, Choice]:
    plan = pick_best(histories[plan_key].records) if plan_key else None
    swaps = {swap.key: swap for swap in plan.swaps} if plan else {}
    return {t.workload: _choose(t, histories[t.key].records, swaps.get(t.key)) for t in tasks}


def candidate_of(task: Task, record: Record) -> Candidate:
    templates = {template.name: template for template in templates_for(task.workload, task.target)}
    return Candidate(templates[record.template], record.knobs)


def _choose(task: Task, records: list[Record], swap: Swap | None) -> Choice:
    if best := pick_best(records):
        # A swap says nothing about a better record that has arrived since.
        if swap and swap.instead_of == best.config_id:
            best = pick_best(record for record in records if record.config_id == swap.use) or best
        return Choice(candidate_of(task, best), best)
    failed = {record.config_id for record in records}
    untried = (candidate for candidate in task.candidates if candidate.id not in failed)
    return Choice(next(untried, task.candidates[0]), None)
