"""The compiler's path from a model to a verified artifact."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tunery.cores import Cores
from tunery.records import Lookup
from tunery.types import TuningOptions, TuningSummary, Verification
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.imported import ImportedModel, import_source
from tunery_compiler.source import Source, each_shape_set
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import RecordStore
from tunery_compiler.tuning.pins import pinned_store
from tunery_compiler.tuning.planning import keep_earlier_unless_beaten, make_plan
from tunery_compiler.tuning.rehearsal import Stage
from tunery_compiler.tuning.runner import LocalRunner
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.check import check_artifact
from tunery_compiler.verification.reference import reference_case

_COMPARING_S, _LONGEST_COMPARISON_S = 3, 600


class Listener(Protocol):
    def stage(self, name: str) -> None: ...

    def tuning(self, summary: TuningSummary) -> None: ...

    def verification(self, result: Verification) -> None: ...


def compile_model(
    source: Source,
    target: Target,
    folder: Path,
    *,
    store: RecordStore,
    options: TuningOptions,
    cores: Cores,
    spent: TuningSummary,
    force: bool,
    listener: Listener,
) -> list[Lookup]:
    """Write the artifact into `folder`. Returns what was found for its plan and its workloads."""
    listener.stage("importing")
    model = import_source(source, target)
    if source.pin:
        store = pinned_store(source.pin, model.tasks)

    tune_model(model, model.tasks, store, options, cores, spent, force, listener)

    listener.stage("building")
    evidence = model.evidence(store)
    write_artifact(model.program, evidence.choices(), folder)

    listener.stage("verifying")
    check_artifact(folder, model.cases, cores, listener.verification)
    return evidence.lookups()


def tune_model(
    model: ImportedModel,
    tasks: Sequence[Task],
    store: RecordStore,
    options: TuningOptions,
    cores: Cores,
    spent: TuningSummary,
    force: bool,
    listener: Listener,
) -> TuningSummary:
    listener.stage("tuning")
    earlier = model.evidence(store).choices()
    session = TuningSession(tasks, store, options, cores, spent, force)
    listener.tuning(session.summary)
    with (
        contextlib.closing(LocalRunner(model.program.target, options)) as runner,
        contextlib.closing(Stage(model.program, [case.inputs for case in model.cases])) as stage,
    ):

        def plan(timing_s: float, limit_s: float) -> None:
            runner.close()  # Its memory and its threads are in the way.
            with stage.rehearsing(timing_s, limit_s) as rehearse:
                make_plan(model.evidence(store), store, rehearse)

        session.run(runner, listener.tuning, plan)
        listener.tuning(session.summary)
        runner.close()
        if session.summary.tuned:
            listener.stage("comparing")
            with cores.held(), stage.rehearsing(_COMPARING_S, _LONGEST_COMPARISON_S) as rehearse:
                keep_earlier_unless_beaten(earlier, model.evidence(store), store, rehearse)
    return session.summary


def verify_again(
    source: Source, target: Target, folder: Path, cores: Cores, listener: Listener
) -> None:
    """Check a stored artifact against other samples."""
    listener.stage("verifying")
    cases = [reference_case(single) for single in each_shape_set(source)]
    check_artifact(folder, cases, cores, listener.verification)
