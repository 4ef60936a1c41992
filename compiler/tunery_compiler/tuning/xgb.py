"""The `xgb` tuner: a boosted model learns where the templates' own estimates are off."""

import math
import random
from collections.abc import Sequence

import numpy as np
import xgboost

from tunery.arrays import Array
from tunery_compiler.kernels.catalogue import TEMPLATES, Candidate

_KNOBS = (
    "outputs",
    "rows",
    "vectors",
    "block",
    "prefetch",
    "unroll",
    "pixels",
    "slices",
    "chunk",
    "copy",
)
_BOOSTING = {"max_depth": 4, "eta": 0.25, "nthread": 1, "objective": "reg:pseudohubererror"}
_ROUNDS = 25
_FEWEST_EXAMPLES = 6
_EXPLORATION = 0.25  # The share of trials drawn from the better third, rather than from the top.


class XgbTuner:
    """One model serves all of a job's workloads, so each learns from the others' trials."""

    name = "xgb"

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._examples: list[list[float]] = []
        self._errors: list[float] = []

    def learn(self, candidate: Candidate, seconds: float) -> None:
        self._examples.append(_features(candidate))
        self._errors.append(math.log(seconds / candidate.cycles))

    def propose(self, untried: Sequence[Candidate], tried: Sequence[Candidate]) -> Candidate:
        """`untried` has the best estimate first."""
        if not tried:
            return untried[0]
        # Estimates err most between algorithms, so each that stands a chance gets a trial.
        seen, limit = {c.algorithm for c in tried}, 1.5 * min(c.cycles for c in tried)
        for candidate in untried:
            if candidate.cycles < limit and candidate.algorithm not in seen:
                return candidate
        ranking = np.argsort(self.predict(untried), kind="stable")
        explores = self._random.random() < _EXPLORATION
        return untried[ranking[self._random.randrange(len(untried) // 3 + 1) if explores else 0]]

    def predict(self, candidates: Sequence[Candidate]) -> Array:
        """Logarithms of their times, up to a constant."""
        estimates = np.log([candidate.cycles for candidate in candidates])
        if len(self._errors) < _FEWEST_EXAMPLES:
            return estimates
        errors = np.array(self._errors) - np.median(self._errors)
        data = xgboost.DMatrix(np.array(self._examples), errors, nthread=1)
        model = xgboost.train(_BOOSTING | {"base_score": 0}, data, _ROUNDS)
        return estimates + model.inplace_predict(np.array([_features(c) for c in candidates]))


def _features(candidate: Candidate) -> list[float]:
    workload, knobs = candidate.template.workload, candidate.knobs
    *pixels, channels = workload.output_shape
    return [
        TEMPLATES.index(type(candidate.template)),
        math.prod(pixels),
        channels,
        math.prod(workload.input_shapes[0]),
        math.prod(workload.weight_shape or ()),
        len(workload.epilogue.steps),
        *(knobs.get(name, 0) for name in _KNOBS),
        knobs.get("rows", knobs.get("pixels", 1)) * knobs.get("vectors", 1),
        knobs.get("rows", 1) * knobs.get("block", 1),
    ]
