"""Builds plans with default kernels, and measures their time and their error."""

import collections
import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from tunery.arrays import Array, read_npz
from tunery.documents.manifest import KernelCall
from tunery.runtime.model import load
from tunery_common.cores import Cores
from tunery_common.hardware import detect_hardware
from tunery_common.shape_sets import ShapeSets
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import KernelCache
from tunery_compiler.frontend.source import Source
from tunery_compiler.importing import import_source
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.artifact_race import kernel_seconds
from tunery_compiler.measuring.executor import Executor
from tunery_compiler.measuring.forked import Forked
from tunery_compiler.measuring.timing import Rounds, median_ratio
from tunery_compiler.narrowing.budget import Budget
from tunery_compiler.narrowing.calibration import Example
from tunery_compiler.narrowing.errors import ModelError, gaps
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.target import Target
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.search import estimated_s

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")

_PROFILES = Rounds(fewest=3, most=100, duration_s=0.5)
_MOST_ROUNDS, _TURN_S, _RACE_S = 30, 0.002, 0.6
_SHARE_OF_LAST_RACE = 0.025  # Of the budget.
_GRACE_S = 5  # A measurement that has begun may end after the budget.


@dataclass(frozen=True)
class Build:
    folder: Path
    on_host: Path  # The same, unless the target is another machine.
    calls: list[KernelCall]  # For the inputs that are timed.
    estimates: dict[str, float]  # Of one call of each kernel with a template.


class _Artifacts:
    """In a fork, where a crash does no harm, and from where their memory is returned."""

    def error(self, folder: Path, examples: Sequence[Example]) -> ModelError:
        run = load(folder).run
        return ModelError.of([gaps(run(e.inputs.read()), read_npz(e.outputs)) for e in examples])

    def seconds(
        self, folders: Sequence[Path], inputs: Mapping[str, Array], threads: int, limit_s: float
    ) -> list[list[float]]:
        runs = {str(n): partial(load(folder).run, inputs) for n, folder in enumerate(folders)}
        return list(racing.race(runs, threads, _MOST_ROUNDS, _TURN_S, limit_s).seconds.values())

    def profile(self, folder: Path, inputs: Mapping[str, Array]) -> dict[str, float]:
        return kernel_seconds(load(folder), inputs, _PROFILES)


class Builder:
    """Times are taken by turns with the float32 build, and so keep to its scale."""

    def __init__(
        self,
        model: ImportedModel,
        executor: Executor | None,
        cores: Cores,
        budget: Budget,
        inputs: Mapping[str, Array],
        folder: Path,
    ) -> None:
        self._model, self._executor, self._cores, self._budget = model, executor, cores, budget
        self._inputs, self._folder, self._target = inputs, folder, model.program.target
        self._is_local, self._count = self._target.hardware.is_local, 0
        self._variant = ShapeSets(model.source.shape_sets).position_for(inputs)
        self._host_cache = KernelCache()
        self.float32 = self._written(model, None)
        self._float32_s: float | None = None

    def build(self, source: Source) -> Build:
        cases, cache = self._model.cases, self._model.program.cache
        return self._written(import_source(source, self._target, cases, cache), source)

    def error(self, build: Build, examples: Sequence[Example]) -> ModelError:
        return self._forked(_Artifacts.error, build.on_host, examples)

    def race(self, builds: Sequence[Build], is_last: bool = False) -> list[float]:
        """The seconds of each."""
        everyone = [self.float32, *builds]
        if self._is_local:
            folders, threads = [each.folder for each in everyone], self._target.concurrency
            limit_s = max(_RACE_S, _SHARE_OF_LAST_RACE * self._budget.total_s * is_last)
            with self._cores.held():
                first, *others = self._forked(
                    _Artifacts.seconds, folders, self._inputs, threads, limit_s
                )
        else:
            first, *others = ([self._elsewhere_s(each)] for each in everyone)
        self._float32_s = self._float32_s or statistics.median(first)
        return [self._float32_s * median_ratio(own, first) for own in others]

    def by_layer(self, build: Build, total_s: float, layers: Sequence[Layer]) -> dict[Layer, float]:
        """A layer's share of `total_s`. It has its conversions, and all since the last layer."""
        calls, each_s = build.calls, build.estimates
        if self._is_local:
            with self._cores.held():
                profile = self._forked(_Artifacts.profile, build.folder, self._inputs)
            counts = collections.Counter(call.kernel for call in calls)
            each_s = {kernel: profile.get(kernel, 0) / count for kernel, count in counts.items()}
        named, found = {layer.name: layer for layer in layers}, dict.fromkeys(layers, 0.0)
        scale = total_s / (sum(each_s.get(call.kernel, 0) for call in calls) or 1)
        owners = [layers[-1]]
        for call in reversed(calls):
            owners = [named[name] for name in call.nodes if name in named] or owners[:1]
            for owner in owners:  # A fused chain has several.
                found[owner] += scale * each_s.get(call.kernel, 0) / len(owners)
        return found

    def _elsewhere_s(self, build: Build) -> float:
        if self._executor is None:
            return sum(build.estimates.get(call.kernel, 0) for call in build.calls) or 1e-9
        return (self._executor.execute(build.folder, [self._inputs]).latency_ms or 1e-6) / 1000

    def _written(self, model: ImportedModel, source: Source | None) -> Build:
        self._count += 1
        folder = on_host = self._folder / f"build{self._count}"
        if self._executor:
            write_artifact(model.program, model.defaults, folder)
        if source and not self._is_local:  # Its kernels round as the target's do.
            host = Target(detect_hardware(), threads=1)
            twin = import_source(source, host, model.cases, self._host_cache)
            write_artifact(twin.program, twin.defaults, on_host := folder / "host")
        seconds = {task.workload: estimated_s(task) for task in model.tasks}
        estimates = {name: seconds[k.workload] for k, name in model.program.kernels.items()}
        return Build(folder, on_host, model.program.calls(model.defaults, self._variant), estimates)

    def _forked(
        self,
        method: Callable[Concatenate[_Artifacts, Parameters], Value],
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Value:
        # A loaded artifact starts its own threads.
        with contextlib.closing(Forked(_Artifacts, threads=1)) as fork:
            return fork.call(max(self._budget.left_s, 0) + _GRACE_S, method, *arguments, **keywords)
