"""Boosted trees that learn where the templates' own estimates are off."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from tunery.arrays import Array
from tunery.documents import TuningOptions
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import default_cycles
from tunery_compiler.tuning.search import Measurement

_BOOSTING = {"max_depth": 5, "eta": 0.1, "colsample_bynode": 0.5, "nthread": 1, "base_score": 0}
_RANKING = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "lambdarank_normalization": False,
    "lambdarank_score_normalization": False,
    "reg_lambda": 8,
}
_OUTLIER = 0.2  # To the regression loss, a larger error counts as no more than this.
_FEWEST_EXAMPLES = 4
_FAILURE = 3  # A failed candidate counts as this many times slower than its workload's slowest.
_LOGITS_PER_LOG = 20  # To the rank loss, a lead of 5% gives odds of about three to one.


class CostModel:
    """Times can be compared only within a workload, so it learns from groups of results."""

    def __init__(
        self,
        options: TuningOptions,
        groups: Iterable[Sequence[Measurement]],
        rounds: int,
        base: "CostModel | None" = None,
    ) -> None:
        """It corrects `base`, or else the estimates."""
        self._base, self._ranks = base, options.loss_type == "rank"
        self._booster: xgboost.Booster | None = None
        usable = [g for g in groups if len(g) > 1 and any(result.seconds for result in g)]
        candidates = [result.candidate for group in usable for result in group]
        self.algorithms = {candidate.algorithm for candidate in candidates}
        self._names = sorted({name for candidate in candidates for name in _features(candidate)})
        if len(candidates) >= _FEWEST_EXAMPLES:
            self._booster = self._train(usable, candidates, rounds)

    def predict(self, candidates: Sequence[Candidate]) -> Array:
        """Logarithms of their times, up to a constant for each workload."""
        if self._booster is None:
            return self._expected(candidates)
        learnt = self._booster.inplace_predict(self._matrix(candidates), predict_type="margin")
        return self._expected(candidates) + (-learnt / _LOGITS_PER_LOG if self._ranks else learnt)

    def _train(
        self, groups: list[Sequence[Measurement]], candidates: list[Candidate], rounds: int
    ) -> xgboost.Booster:
        sizes, expected = [len(group) for group in groups], self._expected(candidates)
        times = [_log_times(group) for group in groups]
        data = xgboost.DMatrix(self._matrix(candidates), nthread=1)
        if self._ranks:
            speeds = np.concatenate([found.max() - found for found in times])
            data.set_info(label=speeds, group=sizes, base_margin=-_LOGITS_PER_LOG * expected)
            return xgboost.train(_BOOSTING | _RANKING, data, rounds)
        wanted, group_of = np.concatenate(times) - expected, np.repeat(range(len(sizes)), sizes)

        def loss(learnt: Array, _: object) -> tuple[Array, Array]:
            errors = learnt - wanted
            errors -= (np.bincount(group_of, errors) / sizes)[group_of]
            return np.clip(errors, -_OUTLIER, _OUTLIER), np.ones_like(errors)

        return xgboost.train(_BOOSTING, data, rounds, obj=loss)

    def _expected(self, candidates: Sequence[Candidate]) -> Array:
        if self._base:
            return self._base.predict(candidates)
        return np.log([_cycles(candidate) for candidate in candidates])

    def _matrix(self, candidates: Sequence[Candidate]) -> Array:
        rows = map(_features, candidates)
        return np.array([[row.get(name, np.nan) for name in self._names] for row in rows])


def _log_times(group: Sequence[Measurement]) -> Array:
    slowest = max(result.seconds or 0 for result in group)
    return np.log([result.seconds or _FAILURE * slowest for result in group])


def _cycles(candidate: Candidate) -> float:
    """A candidate with no estimate starts level with the default."""
    if math.isfinite(candidate.cycles):
        return candidate.cycles
    return default_cycles(candidate.template.workload, candidate.template.target)


@functools.lru_cache(maxsize=2**16)
def _features(candidate: Candidate) -> dict[str, float]:
    default = default_cycles(candidate.template.workload, candidate.template.target)
    return candidate.features() | {"estimate": _cycles(candidate) / default}
