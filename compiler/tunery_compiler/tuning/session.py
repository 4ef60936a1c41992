"""Makes one job's trials until it is time to stop, and keeps some time for a plan."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunery.documents import TuningOptions, TuningSummary
from tunery.documents.tuning import StopReason
from tunery_common.cores import Cores
from tunery_common.records import Effort, History, needs_trials, patience, pick_best
from tunery_common.shared_tuning import OfferedWorkload, Tally
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.model_timer import TimingBudget
from tunery_compiler.measuring.runner import Runner
from tunery_compiler.tuning import stopping
from tunery_compiler.tuning.allocation import Allocation
from tunery_compiler.tuning.coordinator import Alone, Coordinator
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
_CLAIM_POLL_S = 0.15

Origin = Literal["tuned", "reused", "default"]
Report = Callable[[TuningSummary], None]


@dataclass(frozen=True)
class TuningJob:
    options: TuningOptions
    cores: Cores
    spent: TuningSummary = field(default_factory=TuningSummary)  # By the job's earlier attempts.
    force: bool = False
    used_s: float = 0.0  # Of the budget, by a search for precisions.
    most_s: float = math.inf  # The operator's limit, for a job with no budget.
    coordinator: Coordinator | None = None
    is_helper: bool = False  # Then the job's own worker decides when little is left.

    @property
    def limit_s(self) -> float:
        most_s = self.most_s if self.options.is_automatic else math.inf
        return max(min(self.options.limit_s, most_s) - self.used_s, 0)


def effort_for(task: Task, options: TuningOptions) -> Effort | None:
    return Effort.asked(options, task.workload.operator, (t.id for t in task.templates))


class TuningSession:
    def __init__(self, tasks: Sequence[Task], store: RecordStore, job: TuningJob) -> None:
        self._tasks, self._store, self._job = tasks, store, job
        self._options = options = job.options
        self._coordinator = job.coordinator or Alone(store)
        self._seconds, self._stopped = job.spent.seconds, job.spent.stopped
        self._began = self._building_s = self._reserved_s = 0.0
        self._tallies = self._coordinator.tallies()
        self._untallied = max(job.spent.trials - sum(t.trials for t in self._tallies.values()), 0)
        self._decided: set[Task] = set()  # By another job, even if for the default.
        self._searches: list[Search] = []
        self.curve = Curve()
        is_over = options.is_automatic and self._stopped is not None  # In an earlier attempt.
        histories, settled_s = store.history([task.key for task in tasks]), 0.0
        for task in tasks:
            history = histories[task.key]
            best_s = best.seconds if (best := pick_best(history.records)) else None
            self.curve.begin(task, best_s)
            self._note_decided(task, history)
            effort = None if is_over else effort_for(task, options)
            if needs_trials(history.settled_at, effort, job.force):
                search = Search(task, options, tuner_for(task.workload, options.tuner))
                search.update(history.records)
                search.tally = self._tallies.get(task.key, Tally())
                search.is_elsewhere = job.is_helper and task.key in self._tallies
                self._searches.append(search)
            else:
                settled_s += task.calls * (best_s or estimated_s(task))
        is_device = any(t.target.is_gpu or not t.target.hardware.is_local for t in tasks)
        self._rule = stopping.StopRule(len(self._searches), is_device)
        self._note_gain()
        self._usual_s = min(job.limit_s, stopping.USUAL_S if options.is_automatic else math.inf)
        self._allocation = Allocation(self._searches, settled_s, self._patience)

    @property
    def summary(self) -> TuningSummary:
        origins = [self.origin_of(task) for task in self._tasks]
        return TuningSummary(
            kernels=len(origins),
            reused=origins.count("reused"),
            tuned=origins.count("tuned"),
            default=origins.count("default"),
            trials=self._count,
            seconds=round(self._seconds, 3),
            stopped=self._stopped,
        )

    @property
    def has_time_for_plan(self) -> bool:
        return self._reserved_s > 0

    @property
    def open_tasks(self) -> list[Task]:
        """Those that are not settled."""
        return [search.task for search in self._searches]

    def try_first(self, candidates: Mapping[Task, Sequence[Candidate]]) -> None:
        """After each workload's default, and before the tuner's own."""
        for search in self._searches:
            search.first_tries += candidates.get(search.task, ())

    def origin_of(self, task: Task) -> Origin:
        if task.key in self._tallies:
            return "tuned"
        return "reused" if task in self._decided else "default"

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """Other workers may help with the trials that are made within this."""
        if len(self._searches) > 1:
            workloads = [
                OfferedWorkload(key=task.key, workload=task.subject.workload, calls=task.calls)
                for task in self._tasks
            ]
            self._coordinator.offer(workloads, most_helpers=len(self._searches) - 1)
        else:
            self._coordinator.withdraw()
        yield
        if len(self._searches) > 1:
            self._coordinator.withdraw()
            self._follow()
        # Another job may have measured these meanwhile.
        untried = [s.task for s in self._searches if self.origin_of(s.task) == "default"]
        histories = self._store.history([task.key for task in untried]) if untried else {}
        for task in untried:
            self._note_decided(task, histories[task.key])

    def run(self, runner: Runner, report: Report, wants_plan: bool = False) -> None:
        """Makes the trials. If it `wants_plan`, it may leave the last of its time for that."""
        if not self._searches:
            return
        cores, self._stopped, is_waiting = self._job.cores, None, False
        trials = Trials(self._store, self._coordinator, runner, self._options, self._left_s)
        with contextlib.ExitStack() as stack:
            tuners = {
                name: stack.enter_context(contextlib.closing(CheckedTuner(name, self._options)))
                for name in dict.fromkeys(search.tuner for search in self._searches)
            }
            self._began, before = cores.clock() - self._seconds, self._count
            for name, tuner in tuners.items():
                tasks = [search.task for search in self._searches if search.tuner == name]
                tuner.learn(past_measurements(tasks, self._store, self._usual_s))
            while not (reason := self._reason_to_stop()):
                # Batches start small, so that even a short budget gets some trials.
                size = min(runner.batch_size, 1 + len(trials.outcomes))
                with cores.held():
                    if batch := self._propose(tuners, trials, size, is_waiting):
                        self._measure(batch, trials, report)
                    self._coordinator.release()
                if is_waiting := not batch and self._allocation.next() is not None:
                    time.sleep(_CLAIM_POLL_S)
                    self._seconds = self._elapsed_s()
                    if self._follow():
                        report(self.summary)
                if wants_plan and trials.outcomes:
                    self._reserved_s = self._reserve(self._building_s / len(trials.outcomes))
        had_help = self._count - before > len(trials.outcomes)
        if not (had_help and any(search.best for search in self._searches)):
            trials.check_some_worked()
        if self._building_s:
            self._seconds = self._elapsed_s()
        self._stopped = reason

    @contextlib.contextmanager
    def planning(self) -> Iterator[TimingBudget]:
        """The rest of the time, with the cores held."""
        with self._job.cores.held():
            left_s = self._left_s() + _OVERRUN * self._usual_s
            if self._options.is_automatic:
                usual_s = stopping.PLAN_MARGIN * self._usual_s - self._elapsed_s()
                left_s = min(left_s, max(usual_s, stopping.PLAN_MARGIN * self._reserved_s))
            yield TimingBudget(_PER_MODEL_TIMING * self._usual_s, left_s)
        self._seconds = self._elapsed_s()

    @property
    def _count(self) -> int:
        return self._untallied + sum(tally.trials for tally in self._tallies.values())

    def _elapsed_s(self) -> float:
        return self._job.cores.clock() - self._began

    def _left_s(self) -> float:
        return self._job.limit_s - self._elapsed_s()

    def _trials_left(self) -> float:
        return math.inf if self._options.trials is None else self._options.trials - self._count

    def _patience(self, share: float) -> int:
        if self._options.is_automatic:
            return self._rule.patience(share)
        # By default it follows the budget, of which each worker has the whole.
        workers = 1 if self._options.early_stopping else 1 + self._coordinator.helpers()
        return workers * patience(self._options)

    def _reason_to_stop(self) -> StopReason | None:
        is_automatic = self._options.is_automatic
        if self._trials_left() <= 0:
            return "trials"
        if self._allocation.next() is None:
            return "converged" if is_automatic else "early_stopping"
        if self._left_s() <= self._reserved_s:
            return "time_limit" if self._options.budget_s is None else "budget"
        if is_automatic and not self._job.is_helper:
            seconds = self._elapsed_s() + self._reserved_s
            return self._rule.verdict(self._allocation.model_s, seconds)
        return None

    def _propose(
        self, tuners: Mapping[str, CheckedTuner], trials: Trials, size: int, is_waiting: bool
    ) -> Batch:
        batch: Batch = []
        taken: set[Search] = set()  # By a helper, or by another job.
        while len(batch) < min(size, self._trials_left()) and self._left_s() > 0:
            if not (search := self._allocation.next(but=taken)):
                break
            if not search.pending:
                if not self._coordinator.claim(search.task.key, is_waiting):
                    taken.add(search)
                    continue
                self._follow()
                trials.refresh(search)
                if not self._allocation.is_open(search):
                    continue
            search.deadline = time.monotonic() + self._left_s()
            first = next(filter(search.is_new, search.first_tries), None)
            if candidate := first or tuners[search.tuner].propose(search):
                search.pending.append(candidate)
                batch.append((search, candidate))
            else:
                self._allocation.close(search)
        return batch

    def _measure(self, batch: Batch, trials: Trials, report: Report) -> None:
        start = self._job.cores.clock()
        trials.prepare([candidate for _, candidate in batch])
        self._building_s += self._job.cores.clock() - start
        for first in range(0, len(batch), trials.width):
            wave = [
                each for each in batch[first : first + trials.width] if self._is_due(*each, trials)
            ]
            trials.run(wave)
            if self._follow():
                report(self.summary)
            for search, _ in wave:
                search.is_elsewhere = False
        is_hopeless = not any(search.best for search in self._searches)
        if is_hopeless and len(trials.outcomes) >= _MOST_FAILURES_AT_START:
            trials.check_some_worked()

    def _is_due(self, search: Search, candidate: Candidate, trials: Trials) -> bool:
        trials.refresh(search)  # A program that shares a file of records makes no claims.
        search.pending.remove(candidate)
        if self._trials_left() <= 0:
            return False
        if not trials.has_sound_rival(search):
            self._allocation.close(search)
            return False
        return search.is_new(candidate)

    def _follow(self) -> bool:
        """Take in the job's new trials, whoever made them. Returns whether there were any."""
        count, self._tallies = self._count, self._coordinator.tallies()
        moved = [s for s in self._searches if self._tallies.get(s.task.key, s.tally) != s.tally]
        if not moved:
            return False
        self._seconds = self._elapsed_s()
        histories = self._store.history([search.task.key for search in moved])
        for search in moved:
            tally = self._tallies[search.task.key]
            count += tally.trials - search.tally.trials
            search.tally, search.is_elsewhere = tally, True
            search.update(histories[search.task.key].records)
            self.curve.begin(search.task, search.first_s)
            best_s = search.best.seconds if search.best else None
            self.curve.note(count, self._seconds, search.task, best_s)
        self._note_gain()
        return True

    def _note_gain(self) -> None:
        saved_s = sum(s.task.calls * (s.first_s - s.seconds) for s in self._searches if s.first_s)
        self._rule.note(self._count - len(self._tallies), saved_s)

    def _note_decided(self, task: Task, history: History) -> None:
        if history.settled_at or best_of(task, history.records).record:
            self._decided.add(task)

    def _reserve(self, build_s: float) -> float:
        """The time to keep for a plan, or 0 if it is better spent on trials."""
        seconds = {task: estimated_s(task) for task in self._tasks}
        seconds |= {search.task: search.seconds for search in self._searches}
        needed_s = planning_seconds(seconds, build_s, _PER_MODEL_TIMING * self._usual_s)
        share = stopping.MOST_FOR_PLANNING if self._options.is_automatic else _MOST_FOR_PLANNING
        # A job with no budget that has gone on for longer can afford a longer plan.
        return needed_s if needed_s <= share * max(self._usual_s, self._elapsed_s()) else 0
