"""The compiler's path from a model to a verified artifact."""

import contextlib
from pathlib import Path
from typing import Protocol

from tunery.records import Record
from tunery.types import TuningOptions, TuningSummary, Verification
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import lower_graph
from tunery_compiler.building.relax_import import check_operators
from tunery_compiler.graph import optimise
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.source import Source
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import RecordStore, apply_history_best
from tunery_compiler.tuning.runner import LocalRunner
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import extract_tasks
from tunery_compiler.verification.check import check_artifact
from tunery_compiler.verification.reference import reference_case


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
    """Write the artifact into `folder`. Returns the record applied under each workload's key."""
    # All that can refuse the model comes before the budget is spent.
    listener.stage("importing")
    model = load_graph(source)
    check_operators(model.graph)
    case = reference_case(source, model.graph)
    optimise(model)
    program = lower_graph(model, target)

    listener.stage("tuning")
    tasks = extract_tasks(model.graph, target)
    session = TuningSession(tasks, store, options, spent, force)
    listener.tuning(session.summary)
    with contextlib.closing(LocalRunner()) as runner:
        session.run(runner, listener.tuning)
    listener.tuning(session.summary)

    listener.stage("building")
    choices = apply_history_best(tasks, store)
    write_artifact(program, source.inputs, choices, target, folder)

    listener.stage("verifying")
    check_artifact(folder, case, listener.verification)
    return {task.key: choices[task.workload].record for task in tasks}


def verify_again(source: Source, folder: Path, listener: Listener) -> None:
    """Check a stored artifact against other samples."""
    listener.stage("verifying")
    check_artifact(folder, reference_case(source), listener.verification)
