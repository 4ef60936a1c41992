"""What a kernel template provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tunery.arrays import Array
from tunery_compiler.kernels.epilogue import Output
from tunery_compiler.kernels.program import Memory, Program, ceil_div
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.target import Target

Knobs = dict[str, int]
Work = TypeVar("Work", bound=Workload)


@dataclass
class Arguments:
    tensors: list[Memory]  # The inputs, then the packed weights if there are any.
    output: Output


class Template(ABC, Generic[Work]):
    """One algorithm, for one workload on one target."""

    name: str
    # Part of each record's key. Raise it when the same knobs come to mean other code.
    version: int

    def __init__(self, workload: Work, target: Target) -> None:
        self.workload = workload
        self.target = target

    @staticmethod
    @abstractmethod
    def accepts(workload: Workload) -> bool: ...

    @abstractmethod
    def space(self) -> Iterable[Knobs]:
        """Every setting worth measuring. All must be correct."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> float:
        """Rough cycles. The least is the default, and the cost model learns the error."""

    def on_threads(self, cycles: float, jobs: int) -> float:
        """The time of work that is cut into equal jobs."""
        return cycles * ceil_div(jobs, self.target.concurrency) / jobs

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        """The weights as `emit` reads them."""
        return weights

    @abstractmethod
    def emit(self, program: Program, arguments: Arguments, knobs: Knobs) -> None: ...
