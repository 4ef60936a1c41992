"""Builds candidates on the worker, and measures them on several devices at once."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tunery.documents import TuningOptions
from tunery.hardware.machine import allowed_cores
from tunery_compiler.codegen.native import compile_objects, library
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.devices.bench import Built, DeviceBench
from tunery_compiler.measuring.devices.link import Call
from tunery_compiler.measuring.devices.pool import Pool
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.measuring.runner import Outcome, Runner, Timed, Trial, building_batch
from tunery_compiler.measuring.trial_data import trial_function

_REBUILDING_S = 600  # For a kernel that has been built before.


class _Workshop:
    def build(self, candidates: Sequence[Candidate]) -> list[bytes]:
        target = candidates[0].template.target
        codes = compile_objects(list(map(trial_function, candidates)), target, checked=False)
        with ThreadPoolExecutor(allowed_cores()) as threads:
            return list(threads.map(lambda code: library([code], target), codes))


class DeviceRunner(Runner):
    def __init__(self, pool: Pool, options: TuningOptions) -> None:
        self._pool, self._options = pool, options
        self._workshop = Forked(_Workshop, threads=1)  # A build can crash, or never end.
        self._batch: dict[Candidate, bytes] = {}
        self._rivals: dict[object, Built] = {}  # By workload.
        self.batch_size = building_batch()

    def prepare(self, candidates: Sequence[Candidate], timeout_s: float) -> None:
        self._pool.grow(len(candidates))
        self.width = self._pool.size
        self.batch_size = max(building_batch(), 2 * self.width)
        self._batch = {}
        with contextlib.suppress(CallFailed):  # Built alone, the culprit will fail again.
            built = self._workshop.call("build", candidates, timeout_s=timeout_s)
            self._batch = dict(zip(candidates, built, strict=True))

    def check(self, candidate: Candidate, timeout_s: float) -> Outcome:
        return self._outcomes([Trial(candidate, None, timeout_s)], "check")[0]

    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        return self.measure_all([Trial(candidate, best, timeout_s)])[0]

    def measure_all(self, trials: Sequence[Trial]) -> list[Outcome]:
        return self._outcomes(trials, "seconds")

    def close(self) -> None:
        self._workshop.close()
        self._pool.shrink(kept=1)  # That one will verify the artifact.

    def _outcomes(self, trials: Sequence[Trial], method: str) -> list[Outcome]:
        calls, outcomes = dict[int, Call](), dict[int, Outcome]()
        for number, (candidate, best, timeout_s) in enumerate(trials):
            rival = (self._rival(best.candidate), best.seconds) if best else ()
            try:
                arguments = self._built(candidate, timeout_s), self._options, *rival
                calls[number] = Call(
                    DeviceBench, "beside" if best else method, arguments, timeout_s
                )
            except CallFailed as failure:
                outcomes[number] = Outcome(failure.status, error=failure.message)
        for number, reply in zip(calls, self._pool.run(list(calls.values())), strict=True):
            candidate, best, _ = trials[number]
            if failed := reply.failure:
                outcomes[number] = Outcome(failed.status, None, failed.message, reply.device)
                continue
            outcomes[number] = Outcome("ok", reply.value, device=reply.device)
            if best is None or reply.value < best.seconds:
                self._rivals[candidate.template.workload] = Built(candidate, self._batch[candidate])
        return [outcomes[number] for number in range(len(trials))]

    def _built(self, candidate: Candidate, timeout_s: float) -> Built:
        if candidate not in self._batch:
            (self._batch[candidate],) = self._workshop.call(
                "build", [candidate], timeout_s=timeout_s
            )
        return Built(candidate, self._batch[candidate])

    def _rival(self, candidate: Candidate) -> Built:
        workload = candidate.template.workload
        if workload not in self._rivals or self._rivals[workload].candidate != candidate:
            self._rivals[workload] = self._built(candidate, _REBUILDING_S)
        return self._rivals[workload]
