"""Measures and verifies on a GPU, or on the devices behind a tracker."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from tunery.documents import TuningOptions
from tunery.errors import TuneryError
from tunery_common.cores import Cores
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import ModelProgram, Selection
from tunery_compiler.measuring.artifact_race import LONGEST_RACE_S, RACE_S, ArtifactRace, RaceResult
from tunery_compiler.measuring.devices.connection import Call
from tunery_compiler.measuring.devices.models import DeviceModels
from tunery_compiler.measuring.devices.pool import DevicePool, Reply
from tunery_compiler.measuring.devices.runner import DeviceRunner
from tunery_compiler.measuring.execution import Execution, Inputs
from tunery_compiler.measuring.executor import Executor
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.model_timer import ModelTimer, TimingBudget
from tunery_compiler.measuring.racing import TUNERY, UNTUNED, Times
from tunery_compiler.measuring.runner import Runner

Value = TypeVar("Value")

_LONGEST_EXECUTION_S = 1800


class DeviceExecutor(Executor):
    def __init__(self, pool: DevicePool, cores: Cores, is_tracked: bool) -> None:
        self._pool, self._cores, self._is_tracked = pool, cores, is_tracked

    def runner(self, options: TuningOptions) -> Runner:
        return DeviceRunner(self._pool, options)

    def model_timer(self, program: ModelProgram, inputs: Inputs) -> ModelTimer:
        return _DeviceModelTimer(self._pool, program, inputs)

    def execute(self, folder: Path, inputs: Inputs) -> Execution:
        call = Call(_LONGEST_EXECUTION_S, DeviceModels, DeviceModels.execute, folder, inputs)
        reply = self._alone(call)
        if isinstance(reply.result, CallFailed):
            message = f"The compiled model failed on {reply.device}: {reply.result.message}"
            raise TuneryError("run_failed", message)
        return reply.result._replace(device=reply.device if self._is_tracked else None)

    def race(self, race: ArtifactRace) -> RaceResult:
        seconds = {}
        if race.untuned:
            folders, budget = [race.artifact, race.untuned], TimingBudget(RACE_S, LONGEST_RACE_S)
            with contextlib.suppress(TuneryError, CallFailed):
                found = self._alone(_timing(folders, [race.inputs], budget)).value()
                seconds = dict(zip((TUNERY, UNTUNED), found, strict=True))
        return RaceResult(Times(seconds), "Tunery runs ONNX Runtime only on a worker's own CPU")

    def _alone(self, call: Call[Value]) -> Reply[Value]:
        # The jobs of one machine take turns on its GPU as they do on its cores.
        with contextlib.nullcontext() if self._is_tracked else self._cores.held():
            return self._pool.run([call])[0]


class _DeviceModelTimer(ModelTimer):
    def __init__(self, pool: DevicePool, program: ModelProgram, inputs: Inputs) -> None:
        self._pool, self._program, self._inputs = pool, program, inputs

    def model_seconds(
        self, selections: Sequence[Selection], budget: TimingBudget
    ) -> list[list[float]]:
        with tempfile.TemporaryDirectory() as name:
            folders = [Path(name, str(number)) for number in range(len(selections))]
            call = _timing(folders, self._inputs, budget)  # The limit is the device's alone.
            for selection, folder in zip(selections, folders, strict=True):
                write_artifact(self._program, selection, folder)
            (reply,) = self._pool.run([call])
        self.device = reply.device
        return reply.value()


def _timing(folders: list[Path], inputs: Inputs, budget: TimingBudget) -> Call[list[list[float]]]:
    return Call(budget.left_s, DeviceModels, DeviceModels.seconds, folders, inputs, budget.rounds)
