"""Times a whole model with several selections of kernels, where a crash does no harm."""

import math
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tunery_compiler.building.program import ModelProgram, Selection
from tunery_compiler.measuring.execution import Inputs
from tunery_compiler.measuring.forked import Forked
from tunery_compiler.measuring.model_bench import KernelSeconds, ModelBench
from tunery_compiler.measuring.timing import Rounds

FEWEST_ROUNDS = 7
_MOST_ROUNDS = 60


class TimingBudget:
    """Each timing should take about `timing_s`, and all must end within `limit_s` from now.

    On this machine, none is begun whose fewest rounds would take over `longest_s`.
    """

    def __init__(self, timing_s: float, limit_s: float, longest_s: float = math.inf) -> None:
        self.longest_s = longest_s
        self.rounds = Rounds(FEWEST_ROUNDS, _MOST_ROUNDS, timing_s)
        self._deadline = time.monotonic() + limit_s

    @property
    def left_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


class ModelTimer(ABC):
    """A timing that fails raises `CallFailed`."""

    device = socket.gethostname()  # That of the last timing.

    @abstractmethod
    def model_seconds(
        self, selections: Sequence[Selection], budget: TimingBudget
    ) -> list[list[float]]:
        """For each selection and round, the time of a whole run."""

    def close(self) -> None:  # noqa: B027
        pass


class LocalModelTimer(ModelTimer):
    """It keeps what it has built, and can also time each kernel within the model."""

    def __init__(self, program: ModelProgram, inputs: Inputs) -> None:
        self._bench = Forked(lambda: ModelBench(program, inputs), program.target.concurrency)

    def model_seconds(
        self, selections: Sequence[Selection], budget: TimingBudget
    ) -> list[list[float]]:
        terms = budget.rounds, min(budget.left_s, budget.longest_s)
        return self._bench.call(budget.left_s, ModelBench.model_seconds, selections, *terms)

    def kernel_seconds(
        self, selections: Sequence[Selection], budget: TimingBudget
    ) -> list[list[KernelSeconds]]:
        terms = budget.rounds, min(budget.left_s, budget.longest_s)
        return self._bench.call(budget.left_s, ModelBench.kernel_seconds, selections, *terms)

    def close(self) -> None:
        self._bench.close()
