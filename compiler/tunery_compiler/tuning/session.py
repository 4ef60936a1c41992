"""Spends one job's budget on trials, and keeps some for a plan."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunery.documents import TuningOptions, TuningSummary
from tunery_common.cores import Cores
from tunery_common.records import Effort, needs_trials, patience, pick_best
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.model_timer import TimingBudget
from tunery_compiler.measuring.runner import Runner
from tunery_compiler.tuning.allocation import Allocation
from tunery_compiler.tuning.curve import Curve
from tunery_compiler.tuning.planning import planning_seconds
from tunery_compiler.tuning.records.history import best_of
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.search import Search, estimated_s
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.transfer import past_measurements
from tunery_compiler.tuning.trials import Batch, Trials
from tunery_compiler.tuning.tuners.tuner import CheckedTuner, tuner_for

_MOST_FAILURES_AT_START = 10
# Shares of the budget.
_MOST_FOR_PLANNING, _PER_MODEL_TIMING, _OVERRUN = 0.25, 0.03, 0.05

Origin = Literal["tuned", "reused", "default"]


@dataclass(frozen=True)
class TuningJob:
    options: TuningOptions
    cores: Cores
    spent: TuningSummary = field(default_factory=TuningSummary)  # By the job's earlier attempts.
    force: bool = False
    used_s: float = 0.0  # Of the budget, by a search for precisions.


def effort_for(task: Task, options: TuningOptions) -> Effort | None:
    return Effort.asked(options, task.workload.operator, (t.id for t in task.templates))


class TuningSession:
    def __init__(self, tasks: Sequence[Task], store: RecordStore, job: TuningJob) -> None:
        self._tasks = tasks
        self._store = store
        self._options = options = job.options
        self._cores, self._budget_s = job.cores, max(options.budget_s - job.used_s, 0)
        self._count, self._seconds = job.spent.trials, job.spent.seconds
        self.has_time_for_plan = False
        self._began = 0.0
        self._building_s = 0.0
        self._tuned: set[Task] = set()
        self._decided: set[Task] = set()  # By an earlier job, even if for the default.
        self._searches: list[Search] = []
        self.curve = Curve()
        histories = store.history([task.key for task in tasks])
        for task in tasks:
            history = histories[task.key]
            self.curve.begin(task, best.seconds if (best := pick_best(history.records)) else None)
            if history.settled_at or best_of(task, history.records).record:
                self._decided.add(task)
            if needs_trials(history.settled_at, effort_for(task, options), job.force):
                self._searches.append(
                    Search(task, options, tuner_for(task.workload, options.tuner))
                )
                self._searches[-1].update(history.records)
        self._allocation = Allocation(self._searches, patience(options))

    @property
    def summary(self) -> TuningSummary:
        return TuningSummary(
            kernels=len(self._tasks),
            reused=len(self._decided - self._tuned),
            tuned=len(self._tuned),
            default=len(self._tasks) - len(self._decided | self._tuned),
            trials=self._count,
            seconds=round(self._seconds, 3),
        )

    def origin_of(self, task: Task) -> Origin:
        return "tuned" if task in self._tuned else "reused" if task in self._decided else "default"

    def run(
        self, runner: Runner, report: Callable[[TuningSummary], None], wants_plan: bool = False
    ) -> None:
        """Makes the trials. If it `wants_plan`, it may leave the last of the budget for that."""
        if not self._searches:
            return
        budget_s, reserved_s = self._budget_s, 0.0
        trials = Trials(self._store, runner, self._options, self._left_s)
        with contextlib.ExitStack() as stack:
            tuners = {
                name: stack.enter_context(contextlib.closing(CheckedTuner(name, self._options)))
                for name in dict.fromkeys(search.tuner for search in self._searches)
            }
            self._began = self._cores.clock() - self._seconds
            for name, tuner in tuners.items():
                tasks = [search.task for search in self._searches if search.tuner == name]
                tuner.learn(past_measurements(tasks, self._store, budget_s))
            while self._left_s() > reserved_s:
                # Batches start small, so that even a short budget gets some trials.
                size = min(runner.batch_size, 1 + len(trials.outcomes))
                with self._cores.held():
                    if not (batch := self._propose(tuners, trials, size)):
                        break
                    self._measure(batch, trials, report)
                if wants_plan and trials.outcomes:
                    reserved_s = self._reserve(self._building_s / len(trials.outcomes))
        trials.check_some_worked()
        self.has_time_for_plan = reserved_s > 0
        if self._building_s:
            self._seconds = self._cores.clock() - self._began

    @contextlib.contextmanager
    def planning(self) -> Iterator[TimingBudget]:
        """The rest of the budget, with the cores held."""
        budget_s = self._budget_s
        with self._cores.held():
            yield TimingBudget(_PER_MODEL_TIMING * budget_s, self._left_s() + _OVERRUN * budget_s)
        self._seconds = self._cores.clock() - self._began

    def _left_s(self) -> float:
        return self._budget_s - (self._cores.clock() - self._began)

    def _propose(self, tuners: Mapping[str, CheckedTuner], trials: Trials, size: int) -> Batch:
        if self._options.trials is not None:
            size = min(size, self._options.trials - self._count)
        batch: Batch = []
        while len(batch) < size and self._left_s() > 0 and (search := self._allocation.next()):
            if not search.pending:
                trials.refresh(search)
            search.deadline = time.monotonic() + self._left_s()
            # The default goes first, so that no tuner can leave a worse kernel as the best.
            default, tuner = search.task.default, tuners[search.tuner]
            if candidate := default if search.is_new(default) else tuner.propose(search):
                search.pending.append(candidate)
                batch.append((search, candidate))
            else:
                self._allocation.close(search)
        return batch

    def _measure(
        self, batch: Batch, trials: Trials, report: Callable[[TuningSummary], None]
    ) -> None:
        start = self._cores.clock()
        trials.prepare([candidate for _, candidate in batch])
        self._building_s += self._cores.clock() - start
        for first in range(0, len(batch), trials.width):
            wave = [
                each for each in batch[first : first + trials.width] if self._is_due(*each, trials)
            ]
            made = trials.run(wave)
            for search, candidate, outcome in made:
                self._allocation.note(search, candidate, outcome.seconds)
            for search, _, _ in made:
                trials.refresh(search)
                self._count += 1
                self._tuned.add(search.task)
                self._seconds = self._cores.clock() - self._began
                best_s = search.best.seconds if search.best else None
                self.curve.note(self._count, self._seconds, search.task, best_s)
                report(self.summary)
        is_hopeless = not any(search.best for search in self._searches)
        if is_hopeless and len(trials.outcomes) >= _MOST_FAILURES_AT_START:
            trials.check_some_worked()

    def _is_due(self, search: Search, candidate: Candidate, trials: Trials) -> bool:
        trials.refresh(search)  # Another job may be at this workload too.
        search.pending.remove(candidate)
        if not trials.has_sound_rival(search):
            self._allocation.close(search)
            return False
        return search.is_new(candidate)

    def _reserve(self, build_s: float) -> float:
        """The time to keep for a plan, or 0 if the budget is better spent on trials."""
        seconds = {task: estimated_s(task) for task in self._tasks}
        seconds |= {search.task: search.seconds for search in self._searches}
        budget_s = self._budget_s
        needed_s = planning_seconds(seconds, build_s, _PER_MODEL_TIMING * budget_s)
        return needed_s if needed_s <= _MOST_FOR_PLANNING * budget_s else 0
