"""Decides the close calls again, where they count: in the whole model.

A trial times a kernel alone. In a model it finds its data in other caches, or on another core, so
a runner-up can be the faster. The swaps that hold up end to end are stored as a plan.
"""

import logging
import socket
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunery.arrays import Array
from tunery.records import PLAN, Record, Swap, pick_best
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.tuning.forked import CallFailed, Forked
from tunery_compiler.tuning.history import RecordStore, candidate_of, choose, read_histories
from tunery_compiler.tuning.rehearsal import FEWEST_ROUNDS, Lineup, Rehearsal
from tunery_compiler.tuning.tasks import Task

_RIVALS = 2  # For each workload, and so the lineups beside the present one.
_CLOSE, _CLOSE_ALGORITHM = 1.1, 1.3
_LEAST_SHARE = 0.02  # Of the model's time. Less cannot repay the building of rivals.
_REAL_GAIN, _STEADY = 0.98, 0.7

Rehearse = Callable[[str, list[Lineup]], Any]  # Calls the named method of the model's `Rehearsal`.


def planning_seconds(seconds: Mapping[Task, float], build_s: float, timing_s: float) -> float:
    """What `make_plan` will need, from each workload's time and that of building a kernel."""
    model_s, weighty = sum(task.calls * s for task, s in seconds.items()), _weighty(seconds)
    stages = (
        max(timing_s, FEWEST_ROUNDS * runs * model_s) + runs * model_s for runs in (_RIVALS + 1, 2)
    )
    return (len(seconds) + _RIVALS * len(weighty)) * build_s + sum(stages)


def plan_locally(
    key: str,
    tasks: Sequence[Task],
    store: RecordStore,
    program: ModelProgram,
    inputs: Mapping[str, Array],
    timing_s: float,
    deadline: float,
) -> None:
    stage = Forked(lambda: Rehearsal(program, inputs), program.target.concurrency)

    def rehearse(method: str, lineups: list[Lineup]) -> Any:
        return stage.call(method, lineups, timing_s, timeout_s=max(deadline - time.monotonic(), 0))

    try:
        make_plan(key, tasks, store, rehearse)
    except CallFailed as failure:  # The best records alone still make a good artifact.
        logging.getLogger(__name__).warning("No plan was made: %s", failure.message)
    finally:
        stage.close()


def make_plan(key: str, tasks: Sequence[Task], store: RecordStore, rehearse: Rehearse) -> None:
    """Store a plan under `key`, if there are close calls and it beats the one before."""
    histories = read_histories(tasks, store, key)
    choices = choose(tasks, histories, key)
    present = {workload: choice.candidate for workload, choice in choices.items()}
    best = {task: r for task in tasks if (r := pick_best(histories[task.key].records))}
    rivals = {
        task.workload: _rivals(task, histories[task.key].records, present[task.workload])
        for task in _weighty({task: record.seconds or 0 for task, record in best.items()})
    }
    lineups = [
        present | {workload: found[n] for workload, found in rivals.items() if n < len(found)}
        for n in range(max(map(len, rivals.values()), default=0))
    ]
    if not lineups:
        return
    rounds = rehearse("kernel_seconds", [present, *lineups])
    proposed = present | {
        w: _winner(w, [present[w], *found], rounds) for w, found in rivals.items()
    }
    if proposed == present:
        return
    before, after = rehearse("model_seconds", [present, proposed])
    ratio = statistics.median(new / old for old, new in zip(before, after, strict=True))
    if ratio < 1:
        earlier = pick_best(histories[key].records)
        seconds = ratio * ((earlier and earlier.seconds) or statistics.median(before))
        store.add(_plan(key, best, proposed, seconds))


def _weighty(seconds: Mapping[Task, float]) -> list[Task]:
    total = sum(task.calls * s for task, s in seconds.items())
    return [task for task, s in seconds.items() if task.calls * s >= _LEAST_SHARE * total]


def _rivals(task: Task, records: list[Record], present: Candidate) -> list[Candidate]:
    """Another algorithm first, then the default, which luck may have beaten, then the fastest."""
    timed = [(r.seconds, candidate_of(task, r)) for r in records if r.seconds]
    timed.sort(key=lambda pair: (pair[0], pair[1].id))
    others = [(seconds / timed[0][0], c) for seconds, c in timed if c.id != present.id]
    unlike = [
        c for ratio, c in others if c.algorithm != present.algorithm and ratio < _CLOSE_ALGORITHM
    ]
    default = [c for _, c in others if c.id == task.candidates[0].id]
    close = [c for ratio, c in others if ratio < _CLOSE]
    return list({c.id: c for c in (*unlike[:1], *default, *close)}.values())[:_RIVALS]


def _winner(
    workload: Workload, candidates: list[Candidate], rounds: list[list[dict[Workload, float]]]
) -> Candidate:
    """The first, unless another was clearly faster in most rounds."""
    winner, least = candidates[0], _REAL_GAIN
    for candidate, found in zip(candidates[1:], rounds[1:], strict=False):
        ratios = [new[workload] / old[workload] for old, new in zip(rounds[0], found, strict=True)]
        is_steady = statistics.mean(ratio < 1 for ratio in ratios) >= _STEADY
        if is_steady and statistics.median(ratios) < least:
            winner, least = candidate, statistics.median(ratios)
    return winner


def _plan(key: str, best: Mapping[Task, Record], lineup: Lineup, seconds: float) -> Record:
    swaps = [
        Swap(key=task.key, instead_of=record.config_id, use=lineup[task.workload].id)
        for task, record in best.items()
        if lineup[task.workload].id != record.config_id
    ]
    any_record = next(iter(best.values()))
    return Record(
        key=key,
        workload={},
        target=any_record.target,
        versions={"tvm": any_record.versions["tvm"]},
        template=PLAN,
        knobs={},
        swaps=swaps,
        status="ok",
        seconds=seconds,
        tuner=PLAN,
        device=socket.gethostname(),
    )
