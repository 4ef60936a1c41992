"""Spends one job's budget on trials, where the model's time goes."""

import socket
import time
from collections.abc import Callable, Sequence

from tunery.errors import TuneryError
from tunery.records import Effort, History, Record, needs_trials, pick_best
from tunery.types import TuningOptions, TuningSummary
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.history import RecordStore, candidate_of
from tunery_compiler.tuning.planning import planning_seconds
from tunery_compiler.tuning.runner import Outcome, Runner, Timed
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.xgb import XgbTuner

_CYCLES_PER_SECOND = 3e9  # Only to weigh a workload that has no timing yet.
_REAL_GAIN = 0.99
# A workload is left alone after a trial without a real gain for every so many seconds of budget.
_BUDGET_S_PER_PATIENCE = 4
_LEAST_PATIENCE = 8
_MOST_FAILURES_AT_START = 10
_TRIAL_TIMEOUT_S = 30
# Shares of the budget.
_MOST_FOR_PLANNING, _PER_MODEL_TIMING, _OVERRUN = 0.25, 0.03, 0.05

Planner = Callable[[float, float], None]  # Takes seconds for each timing, and a monotonic deadline.


def _estimated_s(task: Task) -> float:
    return task.candidates[0].cycles / _CYCLES_PER_SECOND


class _Search:
    """How far one workload has come."""

    def __init__(self, task: Task, records: list[Record]) -> None:
        self.task = task
        self.tried = [candidate_of(task, record) for record in records]
        measured = {record.config_id for record in records}
        self.untried = [candidate for candidate in task.candidates if candidate.id not in measured]
        best = pick_best(records)
        self.best = Timed(candidate_of(task, best), best.seconds) if best and best.seconds else None
        self.trials_without_gain = 0

    @property
    def seconds(self) -> float:
        return self.best.seconds if self.best else _estimated_s(self.task)

    def note(self, candidate: Candidate, seconds: float | None) -> None:
        self.trials_without_gain += 1
        if seconds is not None and (self.best is None or seconds < self.best.seconds):
            if self.best is None or seconds < _REAL_GAIN * self.best.seconds:
                self.trials_without_gain = 0
            self.best = Timed(candidate, seconds)


class TuningSession:
    def __init__(
        self,
        tasks: Sequence[Task],
        store: RecordStore,
        options: TuningOptions,
        spent: TuningSummary,
        force: bool,
    ) -> None:
        """`spent` is what the job's earlier attempts took from its budget."""
        self._tasks = tasks
        self._store = store
        self._options = options
        self._force = force
        self._histories: dict[str, History] = store.history([task.key for task in tasks])
        self._trials, self._seconds = spent.trials, spent.seconds
        self._began = 0.0
        self._tuned: set[str] = set()
        self._tuner = XgbTuner()

    @property
    def summary(self) -> TuningSummary:
        untouched = [h for key, h in self._histories.items() if key not in self._tuned]
        reused = sum(history.is_reusable for history in untouched)
        return TuningSummary(
            kernels=len(self._tasks),
            reused=reused,
            tuned=len(self._tuned),
            default=len(untouched) - reused,
            trials=self._trials,
            seconds=round(self._seconds, 3),
        )

    def run(
        self,
        runner: Runner,
        report: Callable[[TuningSummary], None],
        planner: Planner | None = None,
    ) -> None:
        """If there were trials, `planner` gets the last of the budget."""
        self._began = time.monotonic() - self._seconds
        searches = self._searches()
        outcomes: list[Outcome] = []
        building_s = reserved_s = 0.0
        while self._left_s > reserved_s:
            # Batches start small, so that even a short budget gets some trials.
            if not (batch := self._propose(searches, min(runner.batch_size, 1 + len(outcomes)))):
                break
            start = time.monotonic()
            runner.prepare([c for _, c in batch], min(_TRIAL_TIMEOUT_S, self._left_s))
            building_s += time.monotonic() - start
            for search, candidate in batch:
                if (outcome := self._measure(runner, search, candidate)) is None:
                    break
                self._record(search, candidate, outcome)
                report(self.summary)
                outcomes.append(outcome)
                if len(outcomes) >= _MOST_FAILURES_AT_START:
                    _check_some_worked(outcomes, searches)
            if planner and outcomes:
                reserved_s = self._reserve(searches, building_s / len(outcomes))
        _check_some_worked(outcomes, searches)
        if planner and reserved_s:
            budget_s = self._options.budget_s
            planner(_PER_MODEL_TIMING * budget_s, self._began + (1 + _OVERRUN) * budget_s)
        if outcomes or building_s:
            self._seconds = time.monotonic() - self._began

    @property
    def _left_s(self) -> float:
        return self._options.budget_s - (time.monotonic() - self._began)

    def _propose(self, searches: list[_Search], count: int) -> list[tuple[_Search, Candidate]]:
        if self._options.trials is not None:
            count = min(count, self._options.trials - self._trials)
        batch: list[tuple[_Search, Candidate]] = []
        while len(batch) < count and (search := self._most_promising(searches)):
            candidate = self._tuner.propose(search.untried, search.tried)
            search.untried.remove(candidate)
            search.tried.append(candidate)
            batch.append((search, candidate))
        return batch

    def _measure(self, runner: Runner, search: _Search, candidate: Candidate) -> Outcome | None:
        """None if the budget ran out, which says nothing about the candidate."""
        left_s, timeout_s = self._left_s, _TRIAL_TIMEOUT_S + 100 * search.seconds
        if left_s <= 0:
            return None
        outcome = runner.measure(candidate, search.best, min(timeout_s, left_s))
        self._seconds = time.monotonic() - self._began
        return None if outcome.status == "timeout" and left_s < timeout_s else outcome

    def _reserve(self, searches: list[_Search], build_s: float) -> float:
        """The time to keep for a plan, or 0 if the budget is better spent on trials."""
        seconds = {task: _estimated_s(task) for task in self._tasks}
        seconds |= {search.task: search.seconds for search in searches}
        budget_s = self._options.budget_s
        needed_s = planning_seconds(seconds, build_s, _PER_MODEL_TIMING * budget_s)
        return needed_s if needed_s <= _MOST_FOR_PLANNING * budget_s else 0

    def _searches(self) -> list[_Search]:
        effort, searches = Effort.of(self._options), []
        for task in self._tasks:
            history = self._histories[task.key]
            if needs_trials(history.settled_at, effort, self._force):
                searches.append(_Search(task, history.records))
        if searches:
            for task in self._tasks:
                for record in self._histories[task.key].records:
                    if record.seconds:
                        self._tuner.learn(candidate_of(task, record), record.seconds)
        return searches

    def _most_promising(self, searches: list[_Search]) -> _Search | None:
        """Trials go to workloads in proportion to their share of the model's time."""
        patience = max(_LEAST_PATIENCE, self._options.budget_s / _BUDGET_S_PER_PATIENCE)
        total = sum(search.task.calls * search.seconds for search in searches)

        def priority(search: _Search) -> float:
            share = search.task.calls * search.seconds / total
            least_share = 1 / (4 * len(searches))  # Its estimate may be far too low.
            return max(share, least_share) / (1 + len(search.tried))

        open_searches = (s for s in searches if s.untried and s.trials_without_gain < patience)
        return max(open_searches, key=priority, default=None)

    def _record(self, search: _Search, candidate: Candidate, outcome: Outcome) -> None:
        self._store.add(
            Record(
                key=search.task.key,
                **search.task.identity,
                template=candidate.template.name,
                knobs=candidate.knobs,
                status=outcome.status,
                seconds=outcome.seconds,
                error=outcome.error,
                tuner=self._tuner.name,
                device=socket.gethostname(),
            )
        )
        search.note(candidate, outcome.seconds)
        if outcome.seconds:
            self._tuner.learn(candidate, outcome.seconds)
        self._trials += 1
        self._tuned.add(search.task.key)


def _check_some_worked(outcomes: list[Outcome], searches: list[_Search]) -> None:
    if outcomes and not any(search.best for search in searches):
        raise TuneryError(
            "tuning_failed",
            f"All {len(outcomes)} candidate kernels failed. The first: {outcomes[0].error}",
        )
