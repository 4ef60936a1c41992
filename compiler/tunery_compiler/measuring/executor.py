"""Where a target's code is measured and verified."""

import contextlib
from abc import ABC, abstractmethod
from pathlib import Path

from tunery.documents import TuningOptions
from tunery_common.cores import Cores
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.measuring.artifact_race import LONGEST_RACE_S, ArtifactRace, RaceResult
from tunery_compiler.measuring.execution import Execution, Inputs, LoadedModel, execute
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.measuring.model_timer import LocalModelTimer, ModelTimer
from tunery_compiler.measuring.runner import LocalRunner, Runner
from tunery_compiler.target import Target


class Executor(ABC):
    @abstractmethod
    def runner(self, options: TuningOptions) -> Runner: ...

    @abstractmethod
    def model_timer(self, program: ModelProgram, inputs: Inputs) -> ModelTimer: ...

    @abstractmethod
    def execute(self, folder: Path, inputs: Inputs) -> Execution: ...

    @abstractmethod
    def race(self, race: ArtifactRace) -> RaceResult:
        """It does not raise: the artifact is verified, and is no worse for a failure here."""


class LocalExecutor(Executor):
    """This machine's CPU."""

    def __init__(self, target: Target, cores: Cores) -> None:
        self._target, self._cores = target, cores

    def runner(self, options: TuningOptions) -> Runner:
        return LocalRunner(self._target, options)

    def model_timer(self, program: ModelProgram, inputs: Inputs) -> ModelTimer:
        return LocalModelTimer(program, inputs)

    def execute(self, folder: Path, inputs: Inputs) -> Execution:
        return execute(LoadedModel(folder), inputs, self._cores.held)

    def race(self, race: ArtifactRace) -> RaceResult:
        # The contenders start their own threads.
        with self._cores.held(), contextlib.closing(Forked(lambda: race, threads=1)) as forked:
            try:
                return forked.call(LONGEST_RACE_S, ArtifactRace.run, self._target.concurrency)
            except CallFailed as failure:
                return RaceResult(not_compared=f"the race failed ({failure.message})")
