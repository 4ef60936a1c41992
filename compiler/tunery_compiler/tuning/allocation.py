"""Decides which workload gets the next trial."""

import math
from collections import Counter

from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.search import Search

_REAL_GAIN = 0.99


class Allocation:
    def __init__(self, searches: list[Search], patience: int) -> None:
        self._searches = searches
        self._patience = patience
        self._closed: set[Search] = set()
        self._without_gain = Counter[Search]()

    def next(self) -> Search | None:
        """Trials go to workloads in proportion to their share of the model's time."""
        total = sum(search.task.calls * search.seconds for search in self._searches)

        def priority(search: Search) -> float:
            share = search.task.calls * search.seconds / total
            least_share = 1 / (4 * len(self._searches))  # Its estimate may be far too low.
            return max(share, least_share) / (1 + search.trials)

        return max(filter(self._is_open, self._searches), key=priority, default=None)

    def close(self, search: Search) -> None:
        self._closed.add(search)

    def note(self, search: Search, candidate: Candidate, seconds: float | None) -> None:
        """A trial's result, of which `search` must not know yet."""
        bar_s = search.best.seconds if search.best else math.inf
        if candidate.template is search.task.auto_schedule:  # Its traces start far behind.
            traces = (r for r in search.records if r.template_id == candidate.template.id)
            bar_s = min((trace.seconds for trace in traces if trace.seconds), default=math.inf)
        gains = seconds is not None and seconds < _REAL_GAIN * bar_s
        self._without_gain[search] = 0 if gains else self._without_gain[search] + 1

    def _is_open(self, search: Search) -> bool:
        # Those that are pending count too, so that a batch cannot outrun the patience.
        fruitless = self._without_gain[search] + len(search.pending)
        return search not in self._closed and fruitless < self._patience
