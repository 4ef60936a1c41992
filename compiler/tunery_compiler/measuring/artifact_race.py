"""A job's race: its artifact, the untuned build and ONNX Runtime."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tunery.arrays import Array
from tunery.documents import Speed
from tunery.errors import last_line
from tunery.runtime.model import CompiledModel, load
from tunery_common.processes import return_freed_memory
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY, UNTUNED, Run, Times
from tunery_compiler.measuring.timing import Rounds, by_turns

RACE_S, LONGEST_RACE_S = 1.2, 240
SLOWEST_RACED_S = 20  # Of one run.
_ROUNDS, _TURN_S = 15, 0.004
_PROFILES = Rounds(fewest=1, most=5, duration_s=0.3)


@dataclass(frozen=True)
class RaceResult:
    times: Times = field(default_factory=lambda: Times({}))
    not_compared: str | None = None  # Why ONNX Runtime took no part.
    kernel_seconds: Mapping[str, float] | None = None

    @property
    def latency_ms(self) -> float | None:
        return self._ms(TUNERY)

    @property
    def speed(self) -> Speed:
        return Speed(
            onnxruntime_ms=self._ms(ONNX_RUNTIME),
            speedup=self._gain(ONNX_RUNTIME),
            not_compared=self.not_compared,
            untuned_ms=self._ms(UNTUNED),
            tuning_gain=self._gain(UNTUNED),
        )

    def _ms(self, name: str) -> float | None:
        return rounded(self.times.ms(name)) if name in self.times.seconds else None

    def _gain(self, over: str) -> float | None:
        """Of the times as they are shown, so that a reader who divides them gets the same."""
        theirs, own = self._ms(over), self._ms(TUNERY)
        return rounded(theirs / own) if theirs and own else None


@dataclass(frozen=True)
class ArtifactRace:
    artifact: Path
    untuned: Path | None  # None if the artifact is that build.
    onnx_file: Path
    inputs: Mapping[str, Array]

    def run(self, threads: int) -> RaceResult:
        """On this machine's CPU."""
        runs, not_compared = dict[str, Run](), None
        try:  # It goes first, since loading takes it the most memory.
            peer = racing.onnx_runtime(self.onnx_file, self.inputs, threads)
            peer()
            runs[ONNX_RUNTIME] = peer
        except Exception as error:
            cause = last_line(error).replace(str(self.onnx_file), "the upload")
            not_compared = f"ONNX Runtime cannot run the model ({cause})"
        return_freed_memory()
        model = load(self.artifact)
        runs[TUNERY] = partial(model.run, self.inputs)
        if self.untuned:
            runs[UNTUNED] = partial(load(self.untuned).run, self.inputs)
        times = racing.race(runs, threads, _ROUNDS, _TURN_S, RACE_S)
        return RaceResult(times, not_compared, kernel_seconds(model, self.inputs))


def kernel_seconds(
    model: CompiledModel, inputs: Mapping[str, Array], rounds: Rounds = _PROFILES
) -> dict[str, float]:
    """The medians of a few runs."""
    (profiles,) = by_turns([partial(model.profile, inputs)], rounds)
    return {name: statistics.median(each[name] for each in profiles) for name in profiles[0]}


def rounded(number: float) -> float:
    return float(f"{number:.4g}")


def slower_than_peer(latency_ms: float | None, speed: Speed) -> list[str]:
    if speed.speedup is None or speed.speedup >= 1:
        return []
    return [
        f"ONNX Runtime is faster on this model: {speed.onnxruntime_ms:.3g} ms against "
        f"{latency_ms:.3g} ms. The artifact has {speed.speedup:.3g}x its speed."
    ]
