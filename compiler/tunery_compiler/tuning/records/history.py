"""The kernels that a model's records choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunery_common.records import (
    PLAN,
    Lookup,
    Record,
    Swap,
    fastest_first,
    pick_best,
)
from tunery_compiler.building.program import Selection
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Workload


@dataclass(frozen=True)
class Choice:
    """`evidence` are the records that lead to it: its own, or the failures of better defaults."""

    candidate: Candidate
    evidence: tuple[Record, ...]

    @property
    def record(self) -> Record | None:
        """None for a default."""
        return pick_best(self.evidence)


def best_of(task: Task, records: Sequence[Record]) -> Choice:
    """The fastest record that can be built, or else the default."""
    for record in fastest_first(records):
        if candidate := task.candidate_of(record):
            return Choice(candidate, (record,))
    # A timeout says more about a job's options than about a kernel.
    failures = {r.config_id: r for r in records if r.status != "timeout"}
    skipped: list[Record] = []
    for candidate in task.candidates.by_estimate():
        if candidate.id not in failures:
            return Choice(candidate, tuple(skipped))
        skipped.append(failures[candidate.id])
    return Choice(task.default, ())


def selection_of(choices: Mapping[Workload, Choice]) -> dict[Workload, Candidate]:
    return {workload: choice.candidate for workload, choice in choices.items()}


class ModelHistory:
    """What a store held about one model at one moment. It does not keep the store."""

    def __init__(self, model: ImportedModel, store: RecordStore) -> None:
        tasks, plan_subject = model.tasks, model.plan_subject
        self._plan_subject, self.program = plan_subject, model.program
        self._histories = store.history([plan_subject.key, *(task.key for task in tasks)])
        self.plan = pick_best(self._histories[plan_subject.key].records)
        self.best = {task: best_of(task, self.records(task)) for task in tasks}

    def records(self, task: Task) -> list[Record]:
        return self._histories[task.key].records

    def choices(self) -> dict[Workload, Choice]:
        """For each workload, the plan's kernel, else its best record's, else its default."""
        swaps = {swap.key: swap for swap in self.plan.swaps} if self.plan else {}
        return {task.workload: self._choice(task, swaps.get(task.key)) for task in self.best}

    def selection(self) -> dict[Workload, Candidate]:
        return selection_of(self.choices())

    def lookups(self) -> list[Lookup]:
        plan = self.plan.config_id if self.plan else None
        found = [Lookup(subject=self._plan_subject, best=plan)]
        for task, choice in self.best.items():
            ranking = [record.config_id for record in fastest_first(self.records(task))]
            best = choice.record.config_id if choice.record else None
            found.append(
                Lookup(
                    subject=task.subject,
                    templates=[template.id for template in task.templates],
                    best=best,
                    passed_over=ranking[: ranking.index(best)] if best else ranking,
                )
            )
        return found

    def plan_for(self, selection: Selection, seconds: float, device: str) -> Record:
        swaps = [
            Swap(key=task.key, instead_of=best.candidate.id, use=selection[task.workload].id)
            for task, best in self.best.items()
            if selection[task.workload] != best.candidate
        ]
        return Record(
            **dict(self._plan_subject),
            template=PLAN,
            template_version=1,
            knobs={},
            swaps=swaps,
            status="ok",
            seconds=seconds,
            tuner=PLAN,
            device=device,
        )

    def _choice(self, task: Task, swap: Swap | None) -> Choice:
        best = self.best[task]
        # A swap says nothing about a better record that has arrived since.
        if swap and swap.instead_of == best.candidate.id:
            swapped = best_of(task, [r for r in self.records(task) if r.config_id == swap.use])
            return swapped if swapped.record else best
        return best
