"""Where candidates are measured."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunery.documents import TuningOptions
from tunery_common.host_cpu import allowed_cores
from tunery_common.records import TrialStatus
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.measuring.kernel_bench import KernelBench
from tunery_compiler.target import Target

_LARGEST_BATCH = 12  # The tuner proposes a batch blind to the results within it.


@dataclass(frozen=True)
class Timed:
    candidate: Candidate
    seconds: float


@dataclass(frozen=True)
class Outcome:
    status: TrialStatus
    seconds: float | None = None
    error: str | None = None
    device: str | None = None  # Unless it is this machine.


class Trial(NamedTuple):
    candidate: Candidate
    best: Timed | None
    timeout_s: float


class Runner(ABC):
    batch_size: int
    width = 1  # How many candidates it measures at once.

    @abstractmethod
    def prepare(self, candidates: Sequence[Candidate], timeout_s: float) -> None:
        """These will be measured next, and may be built side by side."""

    @abstractmethod
    def check(self, candidate: Candidate, timeout_s: float) -> Outcome:
        """Check a candidate, without timing it."""

    @abstractmethod
    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        """Check and time a candidate. Its seconds are on the scale of those of `best`."""

    def measure_all(self, trials: Sequence[Trial]) -> list[Outcome]:
        return [self.measure(*trial) for trial in trials]

    def close(self) -> None:  # noqa: B027
        """It may be used again."""


def building_batch() -> int:
    """Builds differ in length, so a core that ends one early needs another."""
    return min(3 * allowed_cores(), _LARGEST_BATCH)


class LocalRunner(Runner):
    """Builds on all cores and times by turns, so that a build never disturbs a timing."""

    def __init__(self, target: Target, options: TuningOptions) -> None:
        self.batch_size = building_batch()
        self._bench = Forked(lambda: KernelBench(options), target.concurrency)

    def prepare(self, candidates: Sequence[Candidate], timeout_s: float) -> None:
        with contextlib.suppress(CallFailed):  # Measured alone, the culprit will fail again.
            self._bench.call(timeout_s, KernelBench.prepare, candidates)

    def check(self, candidate: Candidate, timeout_s: float) -> Outcome:
        return _outcome(lambda: self._bench.call(timeout_s, KernelBench.check, candidate))

    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        call = self._bench.call
        if best is None:
            return _outcome(lambda: call(timeout_s, KernelBench.seconds, candidate))
        return _outcome(
            lambda: call(timeout_s, KernelBench.beside, candidate, best.candidate, best.seconds)
        )

    def close(self) -> None:
        self._bench.close()


def _outcome(call: Callable[[], float | None]) -> Outcome:
    try:
        return Outcome("ok", call())
    except CallFailed as failure:
        return Outcome(failure.status, error=failure.message)
