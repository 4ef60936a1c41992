"""Makes one job's trials until it is time to stop, and keeps some time for a plan."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from tunery.documents import TuningSummary
from tunery.documents.tuning import StopReason
from tunery_common.records import patience
from tunery_common.shared_tuning import OfferedWorkload
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.model_timer import TimingBudget
from tunery_compiler.measuring.runner import Runner
from tunery_compiler.tuning import stopping
from tunery_compiler.tuning.allocation import Allocation
from tunery_compiler.tuning.coordinator import Alone
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.planning import planning_seconds
from tunery_compiler.tuning.progress import Progress
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.search import Search, estimated_s
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.transfer import past_measurements
from tunery_compiler.tuning.trials import Batch, Trials
from tunery_compiler.tuning.tuners.tuner import CheckedTuner

_MOST_FAILURES_AT_START = 10
# Shares of the budget.
_MOST_FOR_PLANNING, _PER_MODEL_TIMING, _OVERRUN = 0.25, 0.03, 0.05
_CLAIM_POLL_S = 0.15

Report = Callable[[TuningSummary], None]


class TuningSession:
    def __init__(self, tasks: Sequence[Task], store: RecordStore, job: TuningJob) -> None:
        self._tasks, self._store, self._job = tasks, store, job
        self._options = options = job.options
        self._coordinator = job.coordinator or Alone(store)
        self._seconds, self._stopped = job.spent.seconds, job.spent.stopped
        self._began = self._building_s = self._reserved_s = 0.0
        self.progress = progress = Progress(tasks, store, self._coordinator, job)
        self._searches = progress.searches
        is_device = any(t.target.is_gpu or not t.target.hardware.is_local for t in tasks)
        self._rule = stopping.StopRule(len(self._searches), is_device)
        self._rule.note(progress.later_trials, progress.saved_s)
        self._usual_s = min(job.limit_s, stopping.USUAL_S if options.is_automatic else math.inf)
        self._allocation = Allocation(self._searches, progress.settled_s, self._patience)

    @property
    def summary(self) -> TuningSummary:
        origins = [self.progress.origin_of(task) for task in self._tasks]
        return TuningSummary(
            kernels=len(origins),
            reused=origins.count("reused"),
            tuned=origins.count("tuned"),
            default=origins.count("default"),
            trials=self.progress.trials,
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
        self.progress.follow_other_jobs()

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
            self._began, before = cores.clock() - self._seconds, self.progress.trials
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
        had_help = self.progress.trials - before > len(trials.outcomes)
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

    def _elapsed_s(self) -> float:
        return self._job.cores.clock() - self._began

    def _left_s(self) -> float:
        return self._job.limit_s - self._elapsed_s()

    def _trials_left(self) -> float:
        return (
            math.inf
            if self._options.trials is None
            else self._options.trials - self.progress.trials
        )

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
            has_met_all = all(search.trials for search in self._searches)
            return self._rule.verdict(self._allocation.model_s, seconds, has_met_all)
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
            self._job.cores.renew()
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
        if has_moved := self.progress.follow(seconds := self._elapsed_s()):
            self._seconds = seconds
            self._rule.note(self.progress.later_trials, self.progress.saved_s)
        return has_moved

    def _reserve(self, build_s: float) -> float:
        """The time to keep for a plan, or 0 if it is better spent on trials."""
        seconds = {task: estimated_s(task) for task in self._tasks}
        seconds |= {search.task: search.seconds for search in self._searches}
        needed_s = planning_seconds(seconds, build_s, _PER_MODEL_TIMING * self._usual_s)
        share = stopping.MOST_FOR_PLANNING if self._options.is_automatic else _MOST_FOR_PLANNING
        if self._options.is_automatic and not self._reserved_s:
            # An estimate that falls under the limit late must not lengthen a job with little gain.
            elapsed_s = self._elapsed_s()
            if self._usual_s - needed_s < elapsed_s < stopping.PLAN_MARGIN * self._usual_s:
                return 0
        # A job with no budget that has gone on for longer can afford a longer plan.
        return needed_s if needed_s <= share * max(self._usual_s, self._elapsed_s()) else 0
