"""The `xgb` tuner: measures what a cost model expects to be fastest."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tunery.documents import TuningOptions
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.search import Result, Search
from tunery_compiler.tuning.tuners.cost_model import CostModel
from tunery_compiler.tuning.tuners.tuner import Tuner
from tunery_compiler.workloads import Workload

# The share of trials drawn from the better third, not the top. It grows as the top runs out.
_MOST_EXPLORATION, _EXPLORATION_PER_TRIAL = 0.25, 0.02
_CLOSE_ALGORITHM = 1.5
# A model of all that was stored is trained once, and a small one on top of it as results arrive.
_ROUNDS_ON_THE_PAST, _ROUNDS_ON_THE_JOB = 120, 25


class XgbTuner(Tuner):
    def __init__(self, options: TuningOptions) -> None:
        super().__init__(options)
        self._past = CostModel(options, [], 0)
        self._searches: list[Search] = []
        self._model, self._examples = self._past, 0

    def learn(self, past: Iterable[Result]) -> None:
        groups: dict[Workload, list[Result]] = defaultdict(list)
        for result in past:
            groups[result.candidate.template.workload].append(result)
        self._model = self._past = CostModel(self.options, groups.values(), _ROUNDS_ON_THE_PAST)

    def propose(self, search: Search) -> Candidate | None:
        if not (untried := search.untried):
            return None
        ranking = np.argsort(self._trained(search).predict(untried), kind="stable")
        ranked = [untried[place] for place in ranking]
        if newcomer := self._untested_algorithm(search, ranked):
            return newcomer
        exploration = min(_MOST_EXPLORATION, _EXPLORATION_PER_TRIAL * search.trials)
        explores = search.random.random() < exploration
        return ranked[search.random.randrange(len(ranked) // 3 + 1) if explores else 0]

    def _trained(self, search: Search) -> CostModel:
        if search not in self._searches:
            self._searches.append(search)
        if (examples := sum(len(each.records) for each in self._searches)) != self._examples:
            groups = [each.results for each in self._searches]
            self._model = CostModel(self.options, groups, _ROUNDS_ON_THE_JOB, self._past)
            self._examples = examples
        return self._model

    def _untested_algorithm(self, search: Search, ranked: list[Candidate]) -> Candidate | None:
        """Estimates err most between algorithms, so each that stands a chance gets a trial."""
        tried = (*search.pending, *(result.candidate for result in search.results))
        known = self._past.algorithms | {candidate.algorithm for candidate in tried}
        limit = _CLOSE_ALGORITHM * search.task.default.cycles
        close = (c for c in ranked if c.cycles < limit or math.isinf(c.cycles))
        return next((candidate for candidate in close if candidate.algorithm not in known), None)
