"""Where a target's code is measured and verified."""

import contextlib
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunery.documents import TuningOptions
from tunery.errors import TuneryError
from tunery_common.cores import Cores
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.codegen.tools import compile_cuda
from tunery_compiler.measuring.devices.inspection import probe
from tunery_compiler.measuring.devices.link import Call
from tunery_compiler.measuring.devices.models import DeviceModels
from tunery_compiler.measuring.devices.pool import Pool, Reply
from tunery_compiler.measuring.devices.runner import DeviceRunner
from tunery_compiler.measuring.devices.supply import OwnGpu, Tracked
from tunery_compiler.measuring.execution import LoadedModel, Performance, perform
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.measuring.model_timer import Inputs, Lineup, Rehearse, Stage, failure_tolerated
from tunery_compiler.measuring.race import LONGEST_RACE_S, RACE_S, Contest, Result
from tunery_compiler.measuring.racing import TUNERY, UNTUNED, Times
from tunery_compiler.measuring.runner import LocalRunner, Runner
from tunery_compiler.target import Target
from tunery_compiler.tuning.records.history import Choice

_LONGEST_PERFORMANCE_S = 1800


class Venue(ABC):
    makes_plans = False  # A plan needs each kernel's time within the model.
    device = socket.gethostname()  # That of the last rehearsal.

    @abstractmethod
    def runner(self, options: TuningOptions) -> Runner: ...

    @abstractmethod
    def stage(self, program: ModelProgram, inputs: Inputs) -> "Stage | _DeviceStage": ...

    @abstractmethod
    def perform(self, folder: Path, inputs: Inputs) -> Performance: ...

    @abstractmethod
    def race(self, contest: Contest) -> Result:
        """It does not raise: the artifact is verified, and is no worse for a failure here."""


@contextlib.contextmanager
def venue_for(
    target: Target, cores: Cores, on_wait: Callable[[bool], None] = lambda _: None
) -> Iterator[Venue | None]:
    """None if the target has no device. Tools or devices that cannot work fail here, at once."""
    if target.hardware.is_local and not target.is_gpu:
        yield _ThisCpu(target, cores)
        return
    if target.hardware.gpu and target.hardware.gpu.api == "cuda":
        compile_cuda("__global__ void nothing() {}", target)
    probe(target, target.hardware.machine)  # It tries the linker, and every link inherits it.
    if not target.named.has_device:
        yield None
        return
    devices = target.setup.devices
    pool = Pool(Tracked(target, devices, cores, on_wait) if devices else OwnGpu(target), cores)
    try:
        pool.check()
        yield _OnDevices(pool, cores, is_tracked=devices is not None)
    finally:
        pool.shrink(kept=0)


class _ThisCpu(Venue):
    makes_plans = True

    def __init__(self, target: Target, cores: Cores) -> None:
        self._target, self._cores = target, cores

    def runner(self, options: TuningOptions) -> Runner:
        return LocalRunner(self._target, options)

    def stage(self, program: ModelProgram, inputs: Inputs) -> Stage:
        return Stage(program, inputs)

    def perform(self, folder: Path, inputs: Inputs) -> Performance:
        return perform(LoadedModel(folder), inputs, self._cores.held)

    def race(self, contest: Contest) -> Result:
        # The contenders start their own threads.
        with self._cores.held(), contextlib.closing(Forked(lambda: contest, threads=1)) as forked:
            try:
                return forked.call("run", self._target.concurrency, timeout_s=LONGEST_RACE_S)
            except CallFailed as failure:
                return Result(not_compared=f"the race failed ({failure.message})")


class _OnDevices(Venue):
    def __init__(self, pool: Pool, cores: Cores, is_tracked: bool) -> None:
        self.pool, self._cores, self._is_tracked = pool, cores, is_tracked

    def runner(self, options: TuningOptions) -> Runner:
        return DeviceRunner(self.pool, options)

    def stage(self, program: ModelProgram, inputs: Inputs) -> "_DeviceStage":
        return _DeviceStage(self, program, inputs)

    def perform(self, folder: Path, inputs: Inputs) -> Performance:
        call = Call(DeviceModels, "perform", (folder, inputs), _LONGEST_PERFORMANCE_S)
        reply = self._alone(call)
        if reply.failure:
            message = f"The compiled model failed on {reply.device}: {reply.failure.message}"
            raise TuneryError("run_failed", message)
        return reply.value._replace(device=reply.device if self._is_tracked else None)

    def race(self, contest: Contest) -> Result:
        seconds = {}
        if contest.untuned:
            arguments = [contest.artifact, contest.untuned], [contest.inputs], RACE_S
            with contextlib.suppress(TuneryError):
                reply = self._alone(Call(DeviceModels, "seconds", arguments, LONGEST_RACE_S))
                if not reply.failure:
                    seconds = dict(zip((TUNERY, UNTUNED), reply.value, strict=True))
        return Result(Times(seconds), "Tunery runs ONNX Runtime only on a worker's own CPU")

    def _alone(self, call: Call) -> Reply:
        # The jobs of one machine take turns on its GPU as they do on its cores.
        with contextlib.nullcontext() if self._is_tracked else self._cores.held():
            return self.pool.run([call])[0]


class _DeviceStage:
    """It can only time whole models."""

    def __init__(self, venue: _OnDevices, program: ModelProgram, inputs: Inputs) -> None:
        self._venue, self._program, self._inputs = venue, program, inputs

    @contextlib.contextmanager
    def rehearsing(self, timing_s: float, limit_s: float) -> Iterator[Rehearse]:
        def rehearse(method: str, lineups: list[Lineup]) -> Any:
            assert method == "model_seconds"
            with tempfile.TemporaryDirectory() as name:
                folders = [Path(name, str(number)) for number in range(len(lineups))]
                for lineup, folder in zip(lineups, folders, strict=True):
                    choices = {workload: Choice(each, ()) for workload, each in lineup.items()}
                    write_artifact(self._program, choices, folder)
                call = Call(DeviceModels, "seconds", (folders, self._inputs, timing_s), limit_s)
                (reply,) = self._venue.pool.run([call])
            if reply.failure:
                raise reply.failure
            self._venue.device = reply.device
            return reply.value

        with failure_tolerated():
            yield rehearse

    def close(self) -> None:
        pass
