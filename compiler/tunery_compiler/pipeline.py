"""The compiler's path from a model to a verified artifact."""

import contextlib
import gc
from pathlib import Path
from typing import Protocol

from tunery.records import Record, pick_best
from tunery.types import TuningOptions, TuningSummary, Verification
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import ModelProgram, lower_graph
from tunery_compiler.building.relax_import import check_operators
from tunery_compiler.graph import optimise
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.source import Source
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import RecordStore, choose, read_histories
from tunery_compiler.tuning.planning import plan_locally
from tunery_compiler.tuning.runner import LocalRunner
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import Task, extract_tasks, plan_key
from tunery_compiler.verification.check import check_artifact
from tunery_compiler.verification.reference import Case, reference_case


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
    spent: TuningSummary,
    force: bool,
    listener: Listener,
) -> dict[str, Record | None]:
    """Write the artifact into `folder`. Returns the best records, of its plan and workloads."""
    listener.stage("importing")
    program, tasks, key, case = _import(source, target)
    gc.collect()  # The graph holds a copy of the weights, and has cycles.

    listener.stage("tuning")
    session = TuningSession(tasks, store, options, spent, force)
    listener.tuning(session.summary)
    with contextlib.closing(LocalRunner(target)) as runner:

        def plan(timing_s: float, deadline: float) -> None:
            runner.close()  # Its memory and its threads are in the way.
            plan_locally(key, tasks, store, program, case.inputs, timing_s, deadline)

        session.run(runner, listener.tuning, plan)
    listener.tuning(session.summary)

    listener.stage("building")
    histories = read_histories(tasks, store, key)
    write_artifact(program, source.inputs, choose(tasks, histories, key), folder)

    listener.stage("verifying")
    check_artifact(folder, case, listener.verification)
    return {key: pick_best(history.records) for key, history in histories.items()}


def _import(source: Source, target: Target) -> tuple[ModelProgram, list[Task], str, Case]:
    """All that can refuse the model, so that it comes before the budget is spent."""
    model = load_graph(source)
    check_operators(model.graph)
    case = reference_case(source, model.graph)
    optimise(model)
    tasks = extract_tasks(model.graph, target)
    return lower_graph(model, target), tasks, plan_key(model.graph, tasks), case


def verify_again(source: Source, folder: Path, listener: Listener) -> None:
    """Check a stored artifact against other samples."""
    listener.stage("verifying")
    check_artifact(folder, reference_case(source), listener.verification)
