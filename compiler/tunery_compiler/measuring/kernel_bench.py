"""Builds, checks and times candidates in this process."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunery.arrays import Array, aligned_empty
from tunery.documents import TuningOptions
from tunery.runtime import native
from tunery_compiler.codegen.native import ObjectFile, compile_objects, load_kernel
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.trial_data import KERNEL, TrialData, trial_function
from tunery_compiler.workloads.signature import TensorType

# In a model, a kernel's weights have left the cache since its last call. Timed calls take theirs
# from ever new places in an arena that is larger than a core's caches.
_ARENA_ELEMENTS = 32 * 2**20


class CheckedKernel:
    """A candidate, built and shown to be correct."""

    def __init__(
        self, candidate: Candidate, data: TrialData, code: ObjectFile | None = None
    ) -> None:
        arrays, target = data.packed_for(candidate), candidate.template.target
        if code is None:
            (code,) = compile_objects([trial_function(candidate)], target)
        self._function = load_kernel(code, KERNEL, target)
        tensors = arrays.map(native.ffi().from_dlpack)
        for _ in range(2):  # Scratch memory that is never cleared may be clean the first time.
            data.spoil_outputs()
            self._function(*tensors)
            data.check(arrays.outputs)
        self._tensors = replace(tensors, constants=())
        self._constants = list(map(TensorType.of, arrays.constants))

    def time_once(self, weights: Callable[[TensorType], Array]) -> float:
        constants = tuple(native.ffi().from_dlpack(weights(each)) for each in self._constants)
        return timing.timed(self._function, *replace(self._tensors, constants=constants))


class KernelBench:
    def __init__(self, options: TuningOptions) -> None:
        self._options = options
        self._data = functools.lru_cache(maxsize=32)(TrialData)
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
        ratio = timing.ratio(self.timer(candidate), self.timer(rival), self._options)
        del self._kernels[rival if ratio < 1 else candidate]
        return ratio * rival_s

    def timer(self, candidate: Candidate) -> timing.Timer:
        if candidate not in self._kernels:
            data = self._data(candidate.template.workload)
            self._kernels[candidate] = CheckedKernel(candidate, data, self._built.get(candidate))
        return functools.partial(self._kernels[candidate].time_once, self._weights)

    def _weights(self, tensor: TensorType) -> Array:
        size = math.ceil(tensor.size * tensor.itemsize / self._arena.itemsize)
        if self._arena.size < max(size, _ARENA_ELEMENTS):
            self._arena = aligned_empty((max(size, _ARENA_ELEMENTS),))
            self._arena.fill(0.01)
        if self._arena_used + size > self._arena.size or not self._options.enable_cpu_cache_flush:
            self._arena_used = 0
        start = self._arena_used
        # Skip a page too, which the last call may have prefetched.
        self._arena_used += (size // 1024 + 2) * 1024
        return self._arena[start : start + size].view(tensor.dtype)[: tensor.size]
