"""The `xgb` tuner: measures what a cost model expects to be fastest."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tunery.documents import TuningOptions
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.space import MOST_SCANNED
from tunery_compiler.tuning.search import Measurement, Search
from tunery_compiler.tuning.tuners.cost_model import CostModel
from tunery_compiler.tuning.tuners.tuner import Tuner
from tunery_compiler.workloads import Workload

# The share of trials drawn from the better third, not the top. It grows as the top runs out.
_MOST_EXPLORATION, _EXPLORATION_PER_TRIAL = 0.25, 0.02
_CLOSE_ALGORITHM = 1.5
_SAMPLES, _CENTRES = 512, 8  # In a space that is too large to rank.
# A model of all that was stored is trained once, and a small one on top of it as results arrive.
_ROUNDS_ON_THE_PAST, _ROUNDS_ON_THE_JOB = 120, 25


class XgbTuner(Tuner):
    def __init__(self, options: TuningOptions) -> None:
        super().__init__(options)
        self._past = CostModel(options, [], 0)
        self._searches: list[Search] = []
        self._model, self._examples = self._past, 0
        self._rankings: dict[Search, list[Candidate]] = {}  # By the present model.

    def learn(self, past: Iterable[Measurement]) -> None:
        groups: dict[Workload, list[Measurement]] = defaultdict(list)
        for result in past:
            groups[result.candidate.template.workload].append(result)
        self._model = self._past = CostModel(self.options, groups.values(), _ROUNDS_ON_THE_PAST)

    def propose(self, search: Search) -> Candidate | None:
        self._train(search)
        if not (ranked := list(filter(search.is_new, self._rankings.get(search, ())))):
            if not (pool := _pool(search)):
                return None
            order = np.argsort(self._model.predict(pool), kind="stable")
            ranked = self._rankings[search] = [pool[place] for place in order]
        if newcomer := self._untested_algorithm(search, ranked):
            return newcomer
        exploration = min(_MOST_EXPLORATION, _EXPLORATION_PER_TRIAL * search.trials)
        explores = search.random.random() < exploration
        return ranked[search.random.randrange(len(ranked) // 3 + 1) if explores else 0]

    def _train(self, search: Search) -> None:
        if search not in self._searches:
            self._searches.append(search)
        if (examples := sum(len(each.records) for each in self._searches)) != self._examples:
            groups = [each.results for each in self._searches]
            self._model = CostModel(self.options, groups, _ROUNDS_ON_THE_JOB, self._past)
            self._examples, self._rankings = examples, {}

    def _untested_algorithm(self, search: Search, ranked: list[Candidate]) -> Candidate | None:
        """Estimates err most between algorithms, so each that stands a chance gets a trial."""
        tried = (*search.pending, *(result.candidate for result in search.results))
        known = self._past.algorithms | {candidate.algorithm for candidate in tried}
        limit = _CLOSE_ALGORITHM * search.task.default.cycles
        close = (c for c in ranked if c.cycles < limit or math.isinf(c.cycles))
        return next((candidate for candidate in close if candidate.algorithm not in known), None)


def _pool(search: Search) -> list[Candidate]:
    """The untried to rank: all, or else a sample and the neighbours of the fastest."""
    if len(search.task.candidates) <= MOST_SCANNED:
        return search.untried
    centres = search.task.default, *search.fastest(_CENTRES)
    near = (other for centre in centres for other in centre.neighbours() if search.is_new(other))
    return list(dict.fromkeys([*near, *filter(None, (search.sample() for _ in range(_SAMPLES)))]))
