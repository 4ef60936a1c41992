"""Tunes one model: trials, a plan, and a comparison with the kernels that it had before.

The record store comes in here and goes no further than this package. What goes on is data.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tunery.documents import TuningSummary
from tunery.documents.manifest import CurvePoint
from tunery.errors import TuneryError
from tunery_common.shared_tuning import OfferedWorkload
from tunery_common.target_options import tuning_for_target
from tunery_compiler.measuring.executor import Executor
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.model_timer import LocalModelTimer, TimingBudget
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.target import Target
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.planning import keep_earlier_unless_beaten, make_plan
from tunery_compiler.tuning.progress import Origin
from tunery_compiler.tuning.records.history import ModelHistory
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.similar import similar_candidates
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Workload, parse_workload

_COMPARING_S, _LONGEST_ROUNDS_S = 3, 60
_LONGEST_COMPARISON_S = 300  # With its builds.


@dataclass(frozen=True)
class TuningResult:
    history: ModelHistory  # As tuning has left it.
    summary: TuningSummary
    curve: list[CurvePoint]
    origins: dict[Workload, Origin]


def tune_model(
    model: ImportedModel,
    tasks: Sequence[Task],
    store: RecordStore,
    job: TuningJob,
    executor: Executor | None,
    enter: Callable[[str], None],
    report: Callable[[TuningSummary], None],
) -> TuningResult:
    """`tasks` are those of the model's that may get trials. `enter` is told of each stage."""
    enter("tuning")
    job = replace(job, options=tuning_for_target(job.options, model.program.target.named))
    earlier = ModelHistory(model, store).selection()
    session = TuningSession(tasks, store, job)
    report(session.summary)
    if executor:
        session.try_first(similar_candidates(session.open_tasks, store))
        inputs = [case.inputs for case in model.cases]
        with contextlib.closing(executor.model_timer(model.program, inputs)) as timer:
            # A plan needs each kernel's time within the model.
            planner = timer if isinstance(timer, LocalModelTimer) else None
            # Closed before the model is timed, since its memory and its threads are in the way.
            with session.offered(), contextlib.closing(executor.runner(job.options)) as runner:
                session.run(runner, report, wants_plan=planner is not None)
            if planner and session.has_time_for_plan:
                with session.planning() as budget, _failure_tolerated():
                    if plan := make_plan(ModelHistory(model, store), planner, budget):
                        store.add(plan)
            report(session.summary)
            if session.summary.tuned:
                enter("comparing")
                with job.cores.held(), _failure_tolerated():
                    budget = TimingBudget(_COMPARING_S, _LONGEST_COMPARISON_S, _LONGEST_ROUNDS_S)
                    history = ModelHistory(model, store)
                    if plan := keep_earlier_unless_beaten(earlier, history, timer, budget):
                        store.add(plan)
    origins = {task.workload: session.progress.origin_of(task) for task in model.tasks}
    return TuningResult(
        ModelHistory(model, store), session.summary, session.progress.curve.points(), origins
    )


def help_tune(
    offered: Sequence[OfferedWorkload], target: Target, store: RecordStore, job: TuningJob
) -> None:
    """Make trials for a job that another worker runs."""
    tasks = [Task(parse_workload(each.workload), target, each.calls) for each in offered]
    if [task.key for task in tasks] != [each.key for each in offered]:
        raise TuneryError("target_differs", "This worker's records would have other keys.")
    session = TuningSession(tasks, store, job)
    session.try_first(similar_candidates(session.open_tasks, store))
    with open_executor(target, job.cores) as executor:
        assert executor is not None
        with contextlib.closing(executor.runner(job.options)) as runner:
            session.run(runner, lambda _: None)


@contextlib.contextmanager
def _failure_tolerated() -> Iterator[None]:
    """The best records alone still make a good artifact."""
    try:
        yield
    except CallFailed as failure:
        logging.getLogger(__name__).warning("The model could not be timed: %s", failure.message)
