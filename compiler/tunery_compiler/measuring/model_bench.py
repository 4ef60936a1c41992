"""Runs the whole model in this process, with several selections of kernels by turns."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tunery.arrays import aligned_copy, on_huge_pages
from tunery_common import tvm_runtime
from tunery_compiler.building.conversion import Weights
from tunery_compiler.building.program import ModelProgram, Selection
from tunery_compiler.measuring.execution import Inputs
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.profiling import KernelClock
from tunery_compiler.measuring.timing import Rounds, Timer, by_turns, timed
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import TensorType

KernelSeconds = dict[Workload, float]  # Within one run of a model.


class ModelBench:
    def __init__(self, program: ModelProgram, inputs: Inputs) -> None:
        self._program = program
        self._arguments = [
            [
                each if isinstance(each, Weights) else tvm_runtime.as_tensor(aligned_copy(each))
                for each in (*(given[spec.name] for spec in f.variant.inputs), *f.parameters)
            ]
            for f, given in zip(program.functions, inputs, strict=True)
        ]
        self._sizes: dict[tuple[object, ...], int] = {}
        self._weights: dict[tuple[Weights, int], Any] = {}

    def kernel_seconds(
        self, selections: Sequence[Selection], rounds: Rounds, limit_s: float = math.inf
    ) -> list[list[KernelSeconds]]:
        """For each selection and round, each workload's time. A chain's includes its layers'."""

        def timer(selection: Selection) -> Callable[[], KernelSeconds]:
            clock = KernelClock()
            run = self._timer(selection, limit_s / (rounds.fewest * len(selections)), clock)

            def measure() -> KernelSeconds:
                clock.seconds.clear()
                run()
                seconds: KernelSeconds = defaultdict(float)
                for kernel, name in self._program.kernels.items():
                    for workload in filter(None, (kernel.workload, kernel.chain)):
                        seconds[workload] += clock.seconds[name]
                return seconds

            return measure

        return by_turns([timer(selection) for selection in selections], rounds)

    def model_seconds(
        self, selections: Sequence[Selection], rounds: Rounds, limit_s: float = math.inf
    ) -> list[list[float]]:
        """For each selection and round, the time of a whole run."""
        longest_s = limit_s / (rounds.fewest * len(selections))
        return by_turns([self._timer(selection, longest_s) for selection in selections], rounds)

    def _timer(
        self, selection: Selection, longest_s: float, clock: KernelClock | None = None
    ) -> Timer:
        """If a run takes over `longest_s`, the fewest rounds cannot be made, and none is begun."""
        program = self._program
        weights = (each for given in self._arguments for each in given if isinstance(each, Weights))
        packed = {each: self._packed(each, selection) for each in weights}
        types = {each: TensorType(tuple(t.shape), str(t.dtype)) for each, t in packed.items()}
        library = program.linked(selection, types, checked=False)
        machine = tvm_runtime.start_machine(tvm_runtime.open_library(library))
        if clock:
            machine["set_instrument"](tvm_runtime.ffi().convert(clock))

        calls = [
            (machine[function.variant.function], [packed.get(each, each) for each in given])
            for function, given in zip(program.functions, self._arguments, strict=True)
        ]

        def run() -> None:
            for function, arguments in calls:
                function(*arguments)

        if all(timed(run) > longest_s for _ in range(2)):  # The first finds its memory cold.
            raise CallFailed("timeout", "It is too slow to be run often enough.")
        return lambda: timed(run)

    def _packed(self, weights: Weights, selection: Selection) -> Any:
        """Packings of one size share their memory. Results are then wrong, but times are not."""
        kernel = weights.kernel
        key = (
            kernel.workload,
            weights.position,
            kernel.is_called(selection) and selection[kernel.workload].id,
        )
        if (weights, self._sizes.get(key)) not in self._weights:
            packed = weights.packed(selection)
            self._sizes[key] = packed.size
            if (weights, packed.size) not in self._weights:
                (memory,) = on_huge_pages([(packed.shape, packed.dtype.name)])
                memory[...] = packed
                self._weights[weights, packed.size] = tvm_runtime.ffi().from_dlpack(memory)
        return self._weights[weights, self._sizes[key]]
