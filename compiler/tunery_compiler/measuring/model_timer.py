"""Runs the whole model with several lineups of kernels, by turns."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tunery.arrays import Array, aligned_copy, on_huge_pages
from tunery.runtime import native
from tunery.runtime.profiling import KernelClock
from tunery_compiler.building.conversion import Weights
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import TensorType

Result = TypeVar("Result")
Inputs = Sequence[Mapping[str, Array]]  # For each set of shapes.
Lineup = dict[Workload, Candidate]
Rehearse = Callable[[str, list[Lineup]], Any]  # Calls the named method of a `Rehearsal`.

FEWEST_ROUNDS = 7
_MOST_ROUNDS = 60


class Rehearsal:
    def __init__(self, program: ModelProgram, inputs: Inputs) -> None:
        self._program = program
        self._arguments = [
            [
                each if isinstance(each, Weights) else native.ffi().from_dlpack(aligned_copy(each))
                for each in (*(given[spec.name] for spec in f.variant.inputs), *f.parameters)
            ]
            for f, given in zip(program.functions, inputs, strict=True)
        ]
        self._sizes: dict[tuple[Workload, str], int] = {}
        self._weights: dict[tuple[Weights, int], Any] = {}

    def kernel_seconds(
        self, lineups: Sequence[Lineup], duration_s: float
    ) -> list[list[dict[Workload, float]]]:
        """For each lineup and round, the time that each workload took."""

        def timer(lineup: Lineup) -> Callable[[], dict[Workload, float]]:
            clock = KernelClock()
            run = self._stage(lineup, clock)

            def measure() -> dict[Workload, float]:
                clock.seconds.clear()
                run()
                seconds: dict[Workload, float] = defaultdict(float)
                for kernel, name in self._program.kernels.items():
                    seconds[kernel.workload] += clock.seconds[name]
                return seconds

            return measure

        return by_turns([timer(lineup) for lineup in lineups], duration_s)

    def model_seconds(self, lineups: Sequence[Lineup], duration_s: float) -> list[list[float]]:
        """For each lineup and round, the time of a whole run."""
        return by_turns([self._stage(lineup) for lineup in lineups], duration_s)

    def _stage(self, lineup: Lineup, clock: KernelClock | None = None) -> Callable[[], float]:
        program = self._program
        weights = (each for given in self._arguments for each in given if isinstance(each, Weights))
        packed = {each: self._packed(each, lineup) for each in weights}
        types = {each: TensorType(tuple(t.shape), str(t.dtype)) for each, t in packed.items()}
        library = program.linked(lineup, types, checked=False)
        machine = native.start_machine(native.open_library(library))
        if clock:
            machine["set_instrument"](native.ffi().convert(clock))

        calls = [
            (machine[function.variant.function], [packed.get(each, each) for each in given])
            for function, given in zip(program.functions, self._arguments, strict=True)
        ]

        def run() -> float:
            start = time.perf_counter()
            for function, arguments in calls:
                function(*arguments)
            return time.perf_counter() - start

        run()
        return run

    def _packed(self, weights: Weights, lineup: Lineup) -> Any:
        """Packings of one size share their memory. Results are then wrong, but times are not."""
        candidate = lineup[weights.kernel.workload]
        key = weights.kernel.workload, candidate.id
        if (weights, self._sizes.get(key)) not in self._weights:
            packed = candidate.pack(weights.values)
            self._sizes[key] = packed.size
            if (weights, packed.size) not in self._weights:
                (memory,) = on_huge_pages([packed.shape])
                memory[...] = packed
                self._weights[weights, packed.size] = native.ffi().from_dlpack(memory)
        return self._weights[weights, self._sizes[key]]


def by_turns(measures: Sequence[Callable[[], Result]], duration_s: float) -> list[list[Result]]:
    end, results = time.perf_counter() + duration_s, [list[Result]() for _ in measures]
    turns = list(zip(measures, results, strict=True))
    for number in range(_MOST_ROUNDS):
        if number >= FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for measure, found in turns[:: -1 if number % 2 else 1]:  # So that none is always first.
            found.append(measure())
    return results


@contextlib.contextmanager
def failure_tolerated() -> Iterator[None]:
    """If a rehearsal fails, the best records alone still make a good artifact."""
    try:
        yield
    except CallFailed as failure:
        logging.getLogger(__name__).warning("A rehearsal failed: %s", failure.message)


class Stage:
    """Keeps a `Rehearsal` in a process of its own, with what it has built."""

    def __init__(self, program: ModelProgram, inputs: Inputs) -> None:
        self._forked = Forked(lambda: Rehearsal(program, inputs), program.target.concurrency)

    @contextlib.contextmanager
    def rehearsing(self, timing_s: float, limit_s: float) -> Iterator[Rehearse]:
        deadline = time.monotonic() + limit_s

        def rehearse(method: str, lineups: list[Lineup]) -> Any:
            timeout_s = max(deadline - time.monotonic(), 0)
            return self._forked.call(method, lineups, timing_s, timeout_s=timeout_s)

        with failure_tolerated():
            yield rehearse

    def close(self) -> None:
        self._forked.close()
