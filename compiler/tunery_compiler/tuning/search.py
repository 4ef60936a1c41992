"""How far the tuning of one workload has come."""

import random
from dataclasses import dataclass

from tunery.documents import TuningOptions
from tunery_common.records import Record
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.measuring.runner import Timed
from tunery_compiler.tuning.records.history import best_of
from tunery_compiler.tuning.tasks import Task

DEFAULT_TIMEOUT_S = 30.0

_CYCLES_PER_SECOND = 3e9  # Only to weigh a workload that has no timing yet.


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    seconds: float | None  # None if it failed.


def estimated_s(task: Task) -> float:
    return task.default.cycles / _CYCLES_PER_SECOND


class Search:
    """It follows the store, so a tuner sees the trials of earlier jobs and of those beside it."""

    def __init__(self, task: Task, options: TuningOptions) -> None:
        self.task = task
        # Its own, so that a seed gives the same proposals however the workloads take turns.
        self.random = random.Random(f"{options.seed} {task.key}")
        self.records: list[Record] = []
        self.best: Timed | None = None
        self.deadline = 0.0  # By `time.monotonic`, for the next proposal.
        self.pending: list[Candidate] = []  # Proposed, and not yet measured.
        self._timeout_s = options.timeout or DEFAULT_TIMEOUT_S
        self._measured: set[str] = set()

    @property
    def untried(self) -> list[Candidate]:
        """In the order of the templates' spaces."""
        spent = self._spent
        return [candidate for candidate in self.task.candidates if candidate.id not in spent]

    @property
    def results(self) -> list[Result]:
        found = ((self.task.listed(record), record.seconds) for record in self.records)
        return [Result(candidate, seconds) for candidate, seconds in found if candidate]

    @property
    def trials(self) -> int:
        """By all jobs, with those that are about to be made."""
        return len(self._spent)

    @property
    def seconds(self) -> float:
        return self.best.seconds if self.best else estimated_s(self.task)

    @property
    def _spent(self) -> set[str]:
        return self._measured | {candidate.id for candidate in self.pending}

    def is_new(self, candidate: Candidate) -> bool:
        return candidate.id not in self._spent

    def update(self, records: list[Record]) -> None:
        # What timed out under a shorter limit than this job's has not had its chance.
        final = (r for r in records if r.timeout is None or r.timeout >= self._timeout_s)
        self.records = sorted(final, key=lambda record: record.config_id)
        self._measured = {record.config_id for record in self.records}
        choice = best_of(self.task, self.records)
        seconds = choice.record and choice.record.seconds
        self.best = Timed(choice.candidate, seconds) if seconds else None
