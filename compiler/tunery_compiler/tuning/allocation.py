"""Decides which workload gets the next trial."""

from collections.abc import Callable, Collection

from tunery_compiler.tuning.search import Search

# To take a workload over, a worker must build and check its best kernel again.
_ELSEWHERE = 0.5


class Allocation:
    def __init__(
        self, searches: list[Search], settled_s: float, patience: Callable[[float], int]
    ) -> None:
        """`settled_s` is the other workloads' time. `patience` takes a share of the model's."""
        self._searches = searches
        self._settled_s = settled_s
        self._patience = patience
        self._closed: set[Search] = set()

    @property
    def model_s(self) -> float:
        return self._settled_s + sum(map(_seconds, self._searches))

    def next(self, but: Collection[Search] = ()) -> Search | None:
        """Trials go to workloads in proportion to their share of the model's time."""
        total, model_s = sum(map(_seconds, self._searches)), self.model_s

        def priority(search: Search) -> float:
            least_share = 1 / (4 * len(self._searches))  # Its estimate may be far too low.
            share = max(_share(search, total), least_share)
            return share / (1 + search.trials) * (_ELSEWHERE if search.is_elsewhere else 1)

        available = (s for s in self._searches if s not in but and self._is_open(s, model_s))
        return max(available, key=priority, default=None)

    def is_open(self, search: Search) -> bool:
        return self._is_open(search, self.model_s)

    def close(self, search: Search) -> None:
        self._closed.add(search)

    def _is_open(self, search: Search, model_s: float) -> bool:
        # Those that are pending count too, so that a batch cannot outrun the patience.
        fruitless = search.tally.without_gain + len(search.pending)
        return search not in self._closed and fruitless < self._patience(_share(search, model_s))


def _share(search: Search, total_s: float) -> float:
    return _seconds(search) / total_s if total_s else 0


def _seconds(search: Search) -> float:
    return search.task.calls * search.seconds
