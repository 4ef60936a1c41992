"""Builds, checks and times candidates in this process."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunery.arrays import Array, aligned_empty
from tunery.documents import TuningOptions
from tunery_common import tvm_runtime
from tunery_compiler.codegen.native import ObjectFile, compile_objects, load_kernel
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.trial_data import KERNEL, TrialData, trial_cases, trial_function
from tunery_compiler.workloads.signature import Arguments, TensorType, fixed

# In a model, a kernel's weights have left the cache since its last call. Timed calls take theirs
# from ever new places in an arena that is larger than a core's caches.
_ARENA_ELEMENTS = 32 * 2**20


class CheckedKernel:
    """A candidate, built and shown to be correct on each of the `cases`."""

    def __init__(
        self, candidate: Candidate, *cases: TrialData, code: ObjectFile | None = None
    ) -> None:
        packed, target = cases[0].packed_for(candidate), candidate.template.target
        if code is None:
            (code,) = compile_objects([trial_function(candidate)], target)
        self._function = load_kernel(code, KERNEL, target)
        self._tensors: dict[TrialData, Arguments[Any]] = {}
        for data in cases:
            tensors = replace(data.arrays, constants=packed).map(tvm_runtime.ffi().from_dlpack)
            for _ in range(2):  # Scratch memory that is never cleared may be clean the first time.
                data.spoil_outputs()
                self._function(*tensors, *data.sample.sizes)
                data.check(data.arrays.outputs)
            self._tensors[data] = replace(tensors, constants=())
        self._constants = list(map(TensorType.of, packed))

    @property
    def cases(self) -> list[TrialData]:
        return list(self._tensors)

    def time_once(self, data: TrialData, weights: Callable[[TensorType], Array]) -> float:
        constants = tuple(tvm_runtime.ffi().from_dlpack(weights(each)) for each in self._constants)
        tensors = replace(self._tensors[data], constants=constants)
        return timing.timed(self._function, *tensors, *data.sample.sizes)


class KernelBench:
    def __init__(self, options: TuningOptions) -> None:
        self._options = options
        self._cases = functools.lru_cache(maxsize=32)(trial_cases)
        self._kernels: dict[Candidate, CheckedKernel] = {}
        self._built: dict[Candidate, ObjectFile] = {}
        self._arena = aligned_empty((0,))
        self._arena_used = 0

    def prepare(self, candidates: Sequence[Candidate]) -> None:
        functions = list(map(trial_function, candidates))
        objects = compile_objects(functions, candidates[0].template.target, checked=False)
        self._built = dict(zip(candidates, objects, strict=True))

    def check(self, candidate: Candidate) -> None:
        self.timer(candidate)

    def seconds(self, candidate: Candidate) -> float:
        return timing.seconds(self.timer(candidate), self._options)

    def beside(self, candidate: Candidate, rival: Candidate, rival_s: float) -> float:
        """The candidate's seconds, on the scale on which its rival takes `rival_s`."""
        ours, theirs = (self.timer(each, all_sizes=True) for each in (candidate, rival))
        ratio = timing.ratio(ours, theirs, self._options)
        del self._kernels[rival if ratio < 1 else candidate]
        return ratio * rival_s

    def timer(self, candidate: Candidate, all_sizes: bool = False) -> timing.Timer:
        """At the typical sizes, or else weighted over all that it is tried at."""
        if candidate not in self._kernels:
            cases, code = self._cases(candidate.template.workload), self._built.get(candidate)
            self._kernels[candidate] = CheckedKernel(candidate, *cases, code=code)
        kernel = self._kernels[candidate]
        timers = [functools.partial(kernel.time_once, data, self._weights) for data in kernel.cases]
        weights = [data.sample.weight for data in kernel.cases]
        return timing.weighted(timers, weights) if all_sizes else timers[0]

    def _weights(self, tensor: TensorType) -> Array:
        count = math.prod(fixed(tensor.shape))
        size = math.ceil(count * tensor.itemsize / self._arena.itemsize)
        if self._arena.size < max(size, _ARENA_ELEMENTS):
            self._arena = aligned_empty((max(size, _ARENA_ELEMENTS),))
            self._arena.fill(0.01)
        if self._arena_used + size > self._arena.size or not self._options.enable_cpu_cache_flush:
            self._arena_used = 0
        start = self._arena_used
        # Skip a page too, which the last call may have prefetched.
        self._arena_used += (size // 1024 + 2) * 1024
        return self._arena[start : start + size].view(tensor.dtype)[:count]
