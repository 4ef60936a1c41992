"""How far a job's tuning has come, over all its attempts and helpers."""

from collections.abc import Sequence
from typing import Literal

from tunery_common.records import History, needs_trials, pick_best
from tunery_common.shared_tuning import Tally
from tunery_compiler.tuning.coordinator import Coordinator
from tunery_compiler.tuning.curve import Curve
from tunery_compiler.tuning.job import TuningJob, effort_for
from tunery_compiler.tuning.records.history import best_of
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.search import Search, estimated_s
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.tuners.tuner import tuner_for

Origin = Literal["tuned", "reused", "default"]


class Progress:
    def __init__(
        self, tasks: Sequence[Task], store: RecordStore, coordinator: Coordinator, job: TuningJob
    ) -> None:
        self._store, self._coordinator = store, coordinator
        self._tallies = coordinator.tallies()
        # An attempt under an earlier release has left no tallies.
        self._untallied = max(job.spent.trials - sum(t.trials for t in self._tallies.values()), 0)
        self._decided: set[Task] = set()  # By another job, even if for the default.
        self.searches: list[Search] = []
        self.settled_s = 0.0  # What the workloads that have no search take in one run.
        self.curve = Curve()
        is_over = job.options.is_automatic and job.spent.stopped is not None
        histories = store.history([task.key for task in tasks])
        for task in tasks:
            history = histories[task.key]
            best_s = best.seconds if (best := pick_best(history.records)) else None
            self.curve.begin(task, best_s)
            self._note_decided(task, history)
            effort = None if is_over else effort_for(task, job.options)
            if needs_trials(history.settled_at, effort, job.force):
                search = Search(task, job.options, tuner_for(task.workload, job.options.tuner))
                search.update(history.records)
                search.tally = self._tallies.get(task.key, Tally())
                search.is_elsewhere = job.is_helper and task.key in self._tallies
                self.searches.append(search)
            else:
                self.settled_s += task.calls * (best_s or estimated_s(task))

    @property
    def trials(self) -> int:
        return self._untallied + sum(tally.trials for tally in self._tallies.values())

    @property
    def later_trials(self) -> int:
        """Without each workload's first, which has nothing to beat."""
        return self.trials - len(self._tallies)

    @property
    def saved_s(self) -> float:
        """In one run of the model, over the defaults."""
        return sum(s.task.calls * (s.first_s - s.seconds) for s in self.searches if s.first_s)

    def origin_of(self, task: Task) -> Origin:
        if task.key in self._tallies:
            return "tuned"
        return "reused" if task in self._decided else "default"

    def follow(self, seconds: float) -> bool:
        """Take in the job's new trials, whoever made them. Returns whether there were any."""
        count, self._tallies = self.trials, self._coordinator.tallies()
        moved = [s for s in self.searches if self._tallies.get(s.task.key, s.tally) != s.tally]
        histories = self._store.history([search.task.key for search in moved]) if moved else {}
        for search in moved:
            tally = self._tallies[search.task.key]
            count += tally.trials - search.tally.trials
            search.tally, search.is_elsewhere = tally, True
            search.update(histories[search.task.key].records)
            self.curve.begin(search.task, search.first_s)
            self.curve.note(
                count, seconds, search.task, search.best.seconds if search.best else None
            )
        return bool(moved)

    def follow_other_jobs(self) -> None:
        """They may have measured what this job has not come to."""
        untried = [s.task for s in self.searches if self.origin_of(s.task) == "default"]
        histories = self._store.history([task.key for task in untried]) if untried else {}
        for task in untried:
            self._note_decided(task, histories[task.key])

    def _note_decided(self, task: Task, history: History) -> None:
        if history.settled_at or best_of(task, history.records).record:
            self._decided.add(task)
