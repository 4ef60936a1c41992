"""Makes one job's trials, and stores each as it ends."""

import logging
from collections.abc import Callable, Sequence

from tunery.documents import TuningOptions
from tunery.errors import TuneryError
from tunery_common.records import Record
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.runner import Outcome, Runner, Trial
from tunery_compiler.tuning.coordinator import Coordinator
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.search import DEFAULT_TIMEOUT_S, Search

_SLOWEST_RIVAL = 10  # How many times slower than the best a candidate may be, and not time out.

Batch = list[tuple[Search, Candidate]]


class Trials:
    def __init__(
        self,
        store: RecordStore,
        coordinator: Coordinator,
        runner: Runner,
        options: TuningOptions,
        left_s: Callable[[], float],
    ) -> None:
        self._store = store
        self._coordinator = coordinator
        self._runner = runner
        self._options = options
        self._left_s = left_s
        self._sound: set[Candidate] = set()
        self.outcomes: list[Outcome] = []

    @property
    def width(self) -> int:
        return self._runner.width

    def refresh(self, search: Search) -> None:
        key = search.task.key
        search.update(self._store.history([key])[key].records)

    def prepare(self, candidates: Sequence[Candidate]) -> None:
        timeout_s = self._options.timeout or DEFAULT_TIMEOUT_S
        self._runner.prepare(candidates, min(timeout_s, self._left_s()))

    def has_sound_rival(self, search: Search) -> bool:
        """A stored best is checked before it serves as the measure, or others get its blame."""
        while search.best and search.best.candidate not in self._sound:
            rival = search.best.candidate
            timeout_s = max(self._options.timeout or 0, self._default_timeout_s(search))
            outcome = self._runner.check(rival, min(timeout_s, self._left_s()))
            if outcome.status == "ok":
                self._sound.add(rival)
            elif outcome.status in ("wrong", "crashed"):
                self._store.add(self._record(search, rival, outcome))
                self.refresh(search)
            else:
                logging.getLogger(__name__).warning("%s did not run: %s", rival.id, outcome.error)
                return False
        return True

    def run(self, wave: Batch) -> None:
        """Side by side. One that the budget cuts short is left out: that says nothing about it."""
        if (left_s := self._left_s()) <= 0:
            return
        limits = [self._options.timeout or self._default_timeout_s(search) for search, _ in wave]
        pairs = zip(wave, limits, strict=True)
        trials = [Trial(c, search.best, min(limit_s, left_s)) for (search, c), limit_s in pairs]
        for (search, candidate), limit_s, outcome in zip(
            wave, limits, self._runner.measure_all(trials), strict=True
        ):
            if outcome.status == "timeout" and left_s < limit_s:
                continue
            is_gain = search.is_gain(candidate, outcome.seconds)
            self._coordinator.add_trial(self._record(search, candidate, outcome), is_gain)
            self.outcomes.append(outcome)
            if outcome.status == "ok":
                self._sound.add(candidate)

    def check_some_worked(self) -> None:
        if self.outcomes and all(outcome.status != "ok" for outcome in self.outcomes):
            raise TuneryError(
                "tuning_failed",
                f"All {len(self.outcomes)} candidate kernels failed. "
                f"The first: {self.outcomes[0].error}",
            )

    def _default_timeout_s(self, search: Search) -> float:
        repeats_s = timing.longest_s(_SLOWEST_RIVAL * search.seconds / 2, self._options)
        return DEFAULT_TIMEOUT_S + repeats_s

    def _record(self, search: Search, candidate: Candidate, outcome: Outcome) -> Record:
        limit_s = self._options.timeout or DEFAULT_TIMEOUT_S
        return search.task.record(
            candidate,
            outcome.device,
            status=outcome.status,
            seconds=outcome.seconds,
            timeout=limit_s if outcome.status == "timeout" else None,
            error=outcome.error,
            tuner=search.tuner,
        )
