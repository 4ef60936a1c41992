"""Builds, checks and times candidates in this process."""

import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tunery import native
from tunery.arrays import Array, aligned_empty
from tunery_compiler.building.native import compile_kernels, export_library
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.kernels.workloads import Shape, Workload

# Of the largest expected magnitude: a tenth of what a whole model is allowed.
_TOLERANCE = 1e-4
# In a model, a kernel's weights have left the cache since its last call. Timed calls take theirs
# from ever new places in an arena that is larger than a core's caches.
_ARENA_ELEMENTS = 32 * 2**20
_FEWEST_CALLS = 5
_SCREENING_S, _CONFIRMING_S = 0.04, 0.15
_HOPELESS = 1.5


class WrongResult(Exception):
    pass


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape)
    copy[...] = array
    return copy


class Problem:
    """Random data for a workload, with the right answer."""

    def __init__(self, workload: Workload) -> None:
        random = np.random.default_rng(0)

        def normal(shape: Shape, spread: float) -> Array:
            return _aligned(random.standard_normal(shape, np.float32) * spread)

        self.inputs = list(map(normal, workload.input_shapes, workload.input_spreads))
        shape = workload.weight_shape
        self.weights = [normal(shape, 1 / math.sqrt(math.prod(shape[:-1])))] if shape else []
        # Away from zero, because an operand may be a divisor.
        self.operands = [_aligned(random.uniform(0.5, 1.5, s)) for s in workload.operand_shapes]
        self.expected = workload.reference([*self.inputs, *self.weights], self.operands)
        self.output = aligned_empty(workload.output_shape)


class Kernel:
    """A candidate, built and shown to be correct."""

    def __init__(self, candidate: Candidate, problem: Problem) -> None:
        packed = [_aligned(candidate.pack(weights)) for weights in problem.weights]
        arrays = [*problem.inputs, *packed, *problem.operands, problem.output]
        self._function = _build(candidate, [array.shape for array in arrays])
        self._arguments = [native.ffi().from_dlpack(array) for array in arrays]
        problem.output.fill(np.nan)  # So that an element left unwritten shows.
        self._function(*self._arguments)
        error = np.abs(problem.output - problem.expected).max()
        if not error <= _TOLERANCE * np.abs(problem.expected).max():
            raise WrongResult(f"Its output is off by {error:.3g}.")
        self._weight_slots = {len(problem.inputs): array.shape for array in packed}
        for slot in self._weight_slots:
            self._arguments[slot] = None

    def time_once(self, cold: Callable[[Shape], Array]) -> float:
        arguments = list(self._arguments)
        for slot, shape in self._weight_slots.items():
            arguments[slot] = native.ffi().from_dlpack(cold(shape))
        start = time.perf_counter()
        self._function(*arguments)
        return time.perf_counter() - start


def _build(candidate: Candidate, shapes: list[Shape]) -> Any:
    module = compile_kernels(
        {"kernel": candidate.function("kernel", shapes)}, candidate.template.target
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        export_library(module, path)
        return native.open_library(path.read_bytes())["kernel"]


class Bench:
    def __init__(self) -> None:
        self._problem = functools.lru_cache(maxsize=32)(Problem)
        self._kernels: dict[tuple[Workload, str], Kernel] = {}
        self._arena = aligned_empty((0,))
        self._arena_used = 0

    def seconds(self, candidate: Candidate) -> float:
        kernel = self._kernel(candidate)
        return statistics.median(self._repeat(lambda: kernel.time_once(self._cold), _CONFIRMING_S))

    def ratio(self, candidate: Candidate, rival: Candidate) -> float:
        """The candidate's time over its rival's. They take turns, so noise strikes both alike."""
        ours, theirs = self._kernel(candidate), self._kernel(rival)

        def duel() -> float:
            return ours.time_once(self._cold) / theirs.time_once(self._cold)

        ratio = statistics.median(self._repeat(duel, 0))
        if ratio < _HOPELESS:
            ratio = statistics.median(self._repeat(duel, _SCREENING_S))
        if ratio < 1:  # Among many candidates some win by luck, so a winner is timed afresh.
            ratio = statistics.median(self._repeat(duel, _CONFIRMING_S))
        loser = rival if ratio < 1 else candidate
        del self._kernels[loser.template.workload, loser.id]
        return ratio

    def _kernel(self, candidate: Candidate) -> Kernel:
        workload = candidate.template.workload
        if (workload, candidate.id) not in self._kernels:
            self._kernels[workload, candidate.id] = Kernel(candidate, self._problem(workload))
        return self._kernels[workload, candidate.id]

    @staticmethod
    def _repeat(measure: Callable[[], float], duration_s: float) -> list[float]:
        end = time.perf_counter() + duration_s
        results: list[float] = []
        while len(results) < _FEWEST_CALLS or time.perf_counter() < end:
            results.append(measure())
        return results

    def _cold(self, shape: Shape) -> Array:
        size = math.prod(shape)
        if self._arena.size < max(size, _ARENA_ELEMENTS):
            self._arena = aligned_empty((max(size, _ARENA_ELEMENTS),))
            self._arena.fill(0.01)
        if self._arena_used + size > self._arena.size:
            self._arena_used = 0
        start = self._arena_used
        # Skip a page too, which the last call may have prefetched.
        self._arena_used += (size // 1024 + 2) * 1024
        return self._arena[start : start + size].reshape(shape)
