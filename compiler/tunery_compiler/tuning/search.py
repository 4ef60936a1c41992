"""How far the tuning of one workload has come."""

import functools
import math
import random
from dataclasses import dataclass

from tunery.documents import TuningOptions
from tunery_common.records import Record
from tunery_common.shared_tuning import Tally
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.runner import Timed
from tunery_compiler.tuning.records.history import best_of
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Chain

DEFAULT_TIMEOUT_S = 30.0

_REAL_GAIN = 0.99
_MOST_DRAWS = 32  # If all of them were tried, the space is small or nearly used up.
_CYCLES_PER_SECOND = 3e9  # Only to weigh a workload that has no timing yet.


@dataclass(frozen=True)
class Measurement:
    candidate: Candidate
    seconds: float | None  # None if it failed.


def estimated_s(task: Task) -> float:
    return task.default.cycles / _CYCLES_PER_SECOND


class Search:
    """It follows the store, so a tuner sees the trials of earlier jobs and of those beside it."""

    def __init__(self, task: Task, options: TuningOptions, tuner: str) -> None:
        self.task, self.tuner = task, tuner
        # Its own, so that a seed gives the same proposals however the workloads take turns.
        self.random = random.Random(f"{options.seed} {task.key}")
        self.records: list[Record] = []
        self.best: Timed | None = None
        self.first_s: float | None = None  # The default's time, or else the first best's.
        # The default goes first, so that no tuner can leave a worse kernel as the best.
        self.first_tries = [task.default]
        if isinstance(task.workload, Chain):  # No tuner would find one unfused among millions.
            self.first_tries += task.candidates.favourites
        self.tally = Tally()
        self.is_elsewhere = False  # Whether another of the job's workers made its last trial.
        self.deadline = 0.0  # By `time.monotonic`, for the next proposal.
        self.pending: list[Candidate] = []  # Proposed, and not yet measured.
        self._timeout_s = options.timeout or DEFAULT_TIMEOUT_S
        self._measured: set[str] = set()

    @property
    def untried(self) -> list[Candidate]:
        """In the order of the templates' spaces. This lists them all, unlike `sample`."""
        return list(filter(self.is_new, self._listed))

    def sample(self) -> Candidate | None:
        """An untried candidate, each as likely as the others."""
        candidates = self.task.candidates
        draws = (candidates.sample(self.random) for _ in range(_MOST_DRAWS))
        if found := next(filter(self.is_new, draws), None):
            return found
        return self.random.choice(untried) if (untried := self.untried) else None

    @property
    def results(self) -> list[Measurement]:
        found = ((self.task.listed(record), record.seconds) for record in self.records)
        return [Measurement(candidate, seconds) for candidate, seconds in found if candidate]

    def fastest(self, count: int) -> list[Candidate]:
        timed = sorted((r for r in self.results if r.seconds), key=lambda r: r.seconds or 0)
        return [result.candidate for result in timed[:count]]

    @property
    def trials(self) -> int:
        """By all jobs, with those that are about to be made."""
        return len(self._measured | {candidate.id for candidate in self.pending})

    @property
    def seconds(self) -> float:
        return self.best.seconds if self.best else estimated_s(self.task)

    @functools.cached_property
    def _listed(self) -> list[Candidate]:
        return list(self.task.candidates)

    def is_new(self, candidate: Candidate) -> bool:
        is_pending = any(candidate.id == other.id for other in self.pending)
        return candidate.id not in self._measured and not is_pending

    def is_gain(self, candidate: Candidate, seconds: float | None) -> bool:
        """For a trial's result, of which this search must not know yet."""
        bar_s = self.best.seconds if self.best else math.inf
        if candidate.template is self.task.auto_schedule:  # Its traces start far behind.
            traces = (r for r in self.records if r.template_id == candidate.template.id)
            bar_s = min((trace.seconds for trace in traces if trace.seconds), default=math.inf)
        return seconds is not None and seconds < _REAL_GAIN * bar_s

    def update(self, records: list[Record]) -> None:
        # What timed out under a shorter limit than this job's has not had its chance.
        final = (r for r in records if r.timeout is None or r.timeout >= self._timeout_s)
        self.records = sorted(final, key=lambda record: record.config_id)
        self._measured = {record.config_id for record in self.records}
        choice = best_of(self.task, self.records)
        seconds = choice.record and choice.record.seconds
        self.best = Timed(choice.candidate, seconds) if seconds else None
        if seconds and self.first_s is None:
            default = (r.seconds for r in self.records if r.config_id == self.task.default.id)
            self.first_s = next(default, None) or seconds
