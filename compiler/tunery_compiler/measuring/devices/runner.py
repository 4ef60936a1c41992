"""Builds candidates on the worker, and measures them on several devices at once."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tunery.documents import TuningOptions
from tunery_common.host_cpu import allowed_cores
from tunery_compiler.codegen.native import compile_objects, library
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.devices.bench import BuiltKernel, DeviceBench, device_function
from tunery_compiler.measuring.devices.connection import Call
from tunery_compiler.measuring.devices.pool import DevicePool
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.measuring.runner import Outcome, Runner, Timed, Trial, building_batch

_REBUILDING_S = 600  # For a kernel that has been built before.

_Alone = Callable[[DeviceBench, BuiltKernel, TuningOptions], float | None]


class _Builder:
    def build(self, candidates: Sequence[Candidate]) -> list[bytes]:
        target = candidates[0].template.target
        codes = compile_objects(list(map(device_function, candidates)), target, checked=False)
        with ThreadPoolExecutor(allowed_cores()) as threads:
            return list(threads.map(lambda code: library([code], target), codes))


class DeviceRunner(Runner):
    def __init__(self, pool: DevicePool, options: TuningOptions) -> None:
        self._pool, self._options = pool, options
        self._builder = Forked(_Builder, threads=1)  # A build can crash, or never end.
        self._batch: dict[Candidate, bytes] = {}
        self._rivals: dict[object, BuiltKernel] = {}  # By workload.
        self.batch_size = building_batch()

    def prepare(self, candidates: Sequence[Candidate], timeout_s: float) -> None:
        self._pool.grow(len(candidates))
        self.width = self._pool.size
        self.batch_size = max(building_batch(), 2 * self.width)
        self._batch = {}
        with contextlib.suppress(CallFailed):  # Built alone, the culprit will fail again.
            built = self._builder.call(timeout_s, _Builder.build, candidates)
            self._batch = dict(zip(candidates, built, strict=True))

    def check(self, candidate: Candidate, timeout_s: float) -> Outcome:
        return self._outcomes([Trial(candidate, None, timeout_s)], DeviceBench.check)[0]

    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        return self.measure_all([Trial(candidate, best, timeout_s)])[0]

    def measure_all(self, trials: Sequence[Trial]) -> list[Outcome]:
        return self._outcomes(trials, DeviceBench.seconds)

    def close(self) -> None:
        self._builder.close()
        self._pool.shrink(kept=1)  # That one will verify the artifact.

    def _outcomes(self, trials: Sequence[Trial], alone: _Alone) -> list[Outcome]:
        """`alone` is what to do with a candidate that has no rival."""
        calls, outcomes = dict[int, Call[float | None]](), dict[int, Outcome]()
        for number, (candidate, best, timeout_s) in enumerate(trials):
            rival = (self._rival(best.candidate), best.seconds) if best else None
            try:
                given = self._built(candidate, timeout_s), self._options
            except CallFailed as failure:
                outcomes[number] = Outcome(failure.status, error=failure.message)
                continue
            calls[number] = (
                Call(timeout_s, DeviceBench, DeviceBench.beside, *given, *rival)
                if rival
                else Call(timeout_s, DeviceBench, alone, *given)
            )
        for number, reply in zip(calls, self._pool.run(list(calls.values())), strict=True):
            (candidate, best, _), result = trials[number], reply.result
            if isinstance(result, CallFailed):
                outcomes[number] = Outcome(result.status, None, result.message, reply.device)
                continue
            outcomes[number] = Outcome("ok", result, device=reply.device)
            if best is None or (result is not None and result < best.seconds):
                workload = candidate.template.workload
                self._rivals[workload] = BuiltKernel(candidate, self._batch[candidate])
        return [outcomes[number] for number in range(len(trials))]

    def _built(self, candidate: Candidate, timeout_s: float) -> BuiltKernel:
        if candidate not in self._batch:
            (self._batch[candidate],) = self._builder.call(timeout_s, _Builder.build, [candidate])
        return BuiltKernel(candidate, self._batch[candidate])

    def _rival(self, candidate: Candidate) -> BuiltKernel:
        workload = candidate.template.workload
        if workload not in self._rivals or self._rivals[workload].candidate != candidate:
            self._rivals[workload] = self._built(candidate, _REBUILDING_S)
        return self._rivals[workload]
