"""Measures plans until the fastest within the limit is known, and puts that to the test."""

import collections
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tunery.documents import SearchProgress
from tunery.documents.accuracy import LayerPrecision, MeasuredPlan
from tunery.errors import TuneryError
from tunery_compiler.frontend.source import Source
from tunery_compiler.measuring.artifact_race import rounded
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.narrowing.budget import Budget, NothingToGain
from tunery_compiler.narrowing.builds import Build, Builder
from tunery_compiler.narrowing.calibration import Example
from tunery_compiler.narrowing.errors import ModelError
from tunery_compiler.narrowing.frontier import LEAST_GAIN, Forecast, frontier
from tunery_compiler.narrowing.sensitivity import Choices, Table
from tunery_compiler.narrowing.writing import Plan

# The fastest first. A layer that cannot take a precision falls back on the next.
_UNIFORM: list[tuple[LayerPrecision, ...]] = [
    ("int8",),
    ("int8_rows", "bfloat16"),
    ("int8_weights",),
    ("bfloat16",),
    ("bfloat16_weights",),
]
_MOST_STEPS = 5  # Along the frontier.
_LEAST_STEP = 1.01  # A plan that promises less is not worth its build.
_LEAST_SHARE = 0.04  # Of the time, in the layers that can take a precision.
_CORRECTIONS = 0.5, 16  # The least and the greatest factor of a squared error.
_AIM = 0.98  # Of the limit.
_CAUTIONS = 0.75, 0.4  # The errors to aim for after a rejection, as shares of the first choice's.
_LEAST_CAUTION = 0.85  # Each choice has at most this share of the error of the one before.
_FINALISTS = 3
_LARGEST_ERROR = 1000.0  # JSON has no infinity.


@dataclass
class Trial:
    plan: Plan
    source: Source
    build: Build
    seconds: float
    error: ModelError
    bound: float  # What the held-out inputs are likely to show, at most.


@dataclass
class PlanSearch:
    builder: Builder
    write: Callable[[Plan], Source]
    choices: Choices
    guiding: Sequence[Example]
    held_out: Sequence[Example]
    limit: float
    budget: Budget
    trial_s: float  # How long one takes. At first a guess.

    def __post_init__(self) -> None:
        self._layers, self._trials = list(self.choices), dict[Plan, Trial | None]()
        self._failure, self._total = "", _MOST_STEPS
        (self.float32_s,) = self.builder.race([self.builder.float32])

    def run(self, squared_errors: Table) -> tuple[Trial, ModelError]:
        """The choice, and its error on the held-out inputs."""
        seconds = self._layer_seconds(squared_errors)
        self._walk(forecasts := frontier(self._layers, seconds, self._corrected(squared_errors)))
        return self._tested(self._choices(forecasts))

    def plans(self, chosen: Trial | None) -> list[MeasuredPlan]:
        def described(plan: Plan, seconds: float, error: float, is_chosen: bool) -> MeasuredPlan:
            return MeasuredPlan(
                layers=collections.Counter(plan),
                ms=rounded(1000 * seconds),
                error=rounded(min(error, _LARGEST_ERROR)),
                chosen=is_chosen,
            )

        return [
            described(self._uniform("float32"), self.float32_s, 0, chosen is None),
            *(described(t.plan, t.seconds, t.error.measured, t is chosen) for t in self._measured),
        ]

    @property
    def _measured(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if trial]

    def _uniform(self, *precisions: LayerPrecision) -> Plan:
        """Each layer in the first of them that it can take."""
        return tuple(
            next((each for each in precisions if each in choices), "float32")
            for choices in self.choices.values()
        )

    def _layer_seconds(self, squared_errors: Table) -> Table:
        """Each precision is timed within a model that has it throughout.

        Those that are likely to keep the limit go first.
        """
        found, layers, builder = Table(), self._layers, self.builder
        for layer, seconds in builder.by_layer(builder.float32, self.float32_s, layers).items():
            found[layer, "float32"] = seconds

        def matters(precision: LayerPrecision) -> bool:
            able = (layer for layer in layers if precision in self.choices[layer])
            return sum(found[layer, "float32"] for layer in able) > _LEAST_SHARE * self.float32_s

        def is_beyond(plan: Plan) -> bool:
            keys = zip(layers, plan, strict=True)
            return sum(squared_errors.get(key, 0) for key in keys) > self.limit**2

        plans = {order[0]: self._uniform(*order) for order in _UNIFORM if matters(order[0])}
        self._total += len(plans)
        for precision, plan in sorted(plans.items(), key=lambda item: is_beyond(item[1])):
            # Beyond the limit, a plan is of use only if there is time for a mixed one after it.
            if self._has_time(1 + is_beyond(plan)) and (trial := self._try(plan)):
                for layer, seconds in builder.by_layer(trial.build, trial.seconds, layers).items():
                    if plan[layer.number] == precision:
                        found[layer, precision] = seconds
        return found

    def _corrected(self, squared_errors: Table) -> Table:
        """Scaled to add up to the uniform plans' bounds. Those show clipping, and the margin."""
        found = dict(squared_errors)
        for order in reversed(_UNIFORM):
            trial = self._trials.get(plan := self._uniform(*order))
            if trial is None or any(each.is_of_labels for each in trial.error.outputs.values()):
                continue
            keys = [key for key in zip(self._layers, plan, strict=True) if key in found]
            own = [key for key in keys if key[1] == order[0]]
            left = trial.bound**2 - sum(found[key] for key in keys if key not in own)
            if 0 < (total := sum(found[key] for key in own)) < math.inf:
                factor = float(np.clip(left / total, *_CORRECTIONS))
                found |= {key: factor * found[key] for key in own}
        return found

    def _walk(self, forecasts: list[Forecast]) -> None:
        """Closes in on the last plan within the limit. Each one measured corrects the forecasts."""
        within, beyond = 0, len(forecasts)
        factors = dict[float, float]()  # Of a bound over its forecast, by that forecast.
        for _ in range(_MOST_STEPS):
            known = sorted(factors) or [1.0]

            def bound(error: float, known: list[float] = known) -> float:
                return error * float(np.interp(error, known, [factors.get(n, 1) for n in known]))

            between = range(within + 1, beyond)
            likely = [n for n in between if bound(forecasts[n].error) <= _AIM * self.limit]
            position = max(likely, default=within + 1)
            if position >= beyond:
                return
            plan, seconds, error = forecasts[position]
            if within and _LEAST_STEP * seconds > forecasts[within].seconds:
                return
            if plan not in self._trials and not self._has_time():
                return
            trial = self._try(plan)
            if trial and trial.bound <= self.limit:
                within = position
            else:
                beyond = position
            if error:
                factors[error] = min(trial.bound if trial else math.inf, 4 * self.limit) / error

    def _has_time(self, trials: int = 1) -> bool:
        """The last race and the held-out inputs take about as long as one more."""
        return self.budget.allows((trials + 1) * self.trial_s)

    def _try(self, plan: Plan) -> Trial | None:
        if plan not in self._trials:
            for rejected in (trial for trial in self._measured if trial.bound > self.limit):
                shutil.rmtree(rejected.build.folder, ignore_errors=True)
            start_s, self._trials[plan] = self.budget.spent_s, None
            try:
                build = self.builder.build(source := self.write(plan))
                error, (seconds,) = (
                    self.builder.error(build, self.guiding),
                    self.builder.race([build]),
                )
            except (CallFailed, TuneryError) as failure:
                logging.getLogger(__name__).warning("A plan failed: %s", failure.message)
                self._failure = failure.message
            else:
                bound = error.foreseen_bound(len(self.held_out))
                self._trials[plan] = Trial(plan, source, build, seconds, error, bound)
            self.trial_s, done = self.budget.spent_s - start_s, len(self._trials)
            self.budget.report(
                SearchProgress(done=done, total=max(done, self._total), unit="plans")
            )
        return self._trials[plan]

    def _choices(self, forecasts: list[Forecast]) -> Iterator[Trial]:
        """The fastest within the limit, then more cautious ones. No held-out input picks them."""
        finalists = self._allowed(gain=0)[:_FINALISTS]
        if finalists and self.budget.allows(self.trial_s):
            times = self.builder.race([trial.build for trial in finalists], is_last=True)
            for trial, seconds in zip(finalists, times, strict=True):
                trial.seconds = seconds
        if not self._allowed():
            raise NothingToGain(self._why_none())
        yield (first := self._allowed()[0])
        own = next((each.error for each in forecasts if each.plan == first.plan), first.bound)
        last = first
        for share in _CAUTIONS:
            cautious = [each.plan for each in forecasts[1:] if each.error <= share * own]
            if cautious and self._has_time():
                self._try(cautious[-1])
            most = _LEAST_CAUTION * last.error.measured
            safer = [trial for trial in self._allowed() if trial.error.measured < most]
            if safer and self.budget.allows(0):
                yield (last := safer[0])

    def _allowed(self, gain: float = LEAST_GAIN) -> list[Trial]:
        """The fastest first."""
        within = (trial for trial in self._measured if trial.bound <= self.limit)
        faster = (trial for trial in within if gain * trial.seconds < self.float32_s)
        return sorted(faster, key=lambda trial: trial.seconds)

    def _tested(self, choices: Iterator[Trial]) -> tuple[Trial, ModelError]:
        for trial in choices:
            error = self.builder.error(trial.build, self.held_out)
            if error.bound <= self.limit:
                return trial, error
        raise NothingToGain(
            f"A narrower model kept the limit of {self.limit:g} during the search, but not on the "
            f"held-out inputs, where its error was {error.bound:.2g}. More inputs may help."
        )

    def _why_none(self) -> str:
        faster = [trial for trial in self._measured if LEAST_GAIN * trial.seconds < self.float32_s]
        if self._failure and not self._measured:
            return f"No narrower model could be built and run. {self._failure}"
        if self.budget.left_s < 2 * self.trial_s and self.budget.has_cut_short:
            return "The budget ended before a faster model within the limit was found."
        if not faster:
            return "No narrower model was faster on this target."
        best = min(faster, key=lambda trial: trial.bound)
        reason = f"No faster model kept the limit of {self.limit:g}."
        if not math.isfinite(best.bound):
            return f"{reason} Each changed where an output is NaN, infinite or all zeros."
        hint = " More calibration inputs would narrow the margin."
        return (
            f"{reason} The nearest had an error of {best.error.measured:.2g}, or {best.bound:.2g} "
            f"with the margin for new inputs.{hint * (best.error.measured <= self.limit)}"
        )
