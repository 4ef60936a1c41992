"""Decides the close calls again, where they count: in the whole model.

A trial times a kernel alone. In a model it finds its data in other caches, or on another core, so
a runner-up can be the faster. The swaps that hold up end to end are stored as a plan.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from tunery_common.records import Record, fastest_first
from tunery_compiler.building.program import Selection
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.model_bench import KernelSeconds
from tunery_compiler.measuring.model_timer import (
    FEWEST_ROUNDS,
    LocalModelTimer,
    ModelTimer,
    TimingBudget,
)
from tunery_compiler.measuring.timing import median_ratio
from tunery_compiler.tuning.records.history import ModelHistory
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Chain, Workload

_RIVALS = 2  # For each workload, and so the selections beside the present one.
_CLOSE, _CLOSE_ALGORITHM = 1.1, 1.3
_LEAST_SHARE = 0.02  # Of the model's time. Less cannot repay the building of rivals.
_REAL_GAIN, _STEADY = 0.98, 0.7
_SURE = 1.64  # Standard deviations. Luck goes so far one time in twenty.
_JUST_AHEAD = 0.999  # The plan with the fewest seconds counts, so a new one needs fewer.


def planning_seconds(seconds: Mapping[Task, float], build_s: float, timing_s: float) -> float:
    """What `make_plan` will need, from each workload's time and that of building a kernel."""
    in_a_run = {task: task.calls * s for task, s in seconds.items()}
    model_s, weighty = sum(in_a_run.values()), _weighty(in_a_run)
    stages = (
        max(timing_s, FEWEST_ROUNDS * runs * model_s) + runs * model_s for runs in (_RIVALS + 1, 2)
    )
    return (sum(task.calls > 0 for task in seconds) + _RIVALS * len(weighty)) * build_s + sum(
        stages
    )


def make_plan(history: ModelHistory, timer: LocalModelTimer, budget: TimingBudget) -> Record | None:
    """A plan, if there are close calls and it beats the one before."""
    present = history.selection()
    seconds = {task: best.record.seconds or 0 for task, best in history.best.items() if best.record}
    counts = history.program.counts(present)
    rivals = {
        task.workload: _rivals(task, history.records(task), seconds[task], present[task.workload])
        for task in _weighty({task: counts[task.workload] * s for task, s in seconds.items()})
    }
    # A chain's race would decide how often its layers are called, and not only how fast they are.
    for chain in [work for work, found in rivals.items() if found and isinstance(work, Chain)]:
        rivals = {work: found for work, found in rivals.items() if work not in chain.layers}
    selections = [
        present | {workload: found[n] for workload, found in rivals.items() if n < len(found)}
        for n in range(max(map(len, rivals.values()), default=0))
    ]
    if not selections:
        return None
    rounds = timer.kernel_seconds([present, *selections], budget)
    winners = {w: _winner(w, [present[w], *found], rounds) for w, found in rivals.items()}
    if (selection := present | winners) == present:
        return None
    present_s, selection_s = timer.model_seconds([present, selection], budget)
    if not _is_surely_faster(selection_s, than=present_s):
        return None
    return _plan(history, selection, selection_s, present_s, timer.device)


def keep_earlier_unless_beaten(
    earlier: Selection, history: ModelHistory, timer: ModelTimer, budget: TimingBudget
) -> Record | None:
    """So that tuning cannot make a model slower: a plan that keeps the kernels it had."""
    present = history.selection()
    selection = dict(present)
    for task in history.best:
        candidate = earlier[task.workload]
        if any(r.config_id == candidate.id and r.seconds for r in history.records(task)):
            selection[task.workload] = candidate
    if selection == present:
        return None
    present_s, selection_s = timer.model_seconds([present, selection], budget)
    if _is_surely_faster(present_s, than=selection_s):
        return None
    return _plan(history, selection, selection_s, present_s, timer.device)


def _is_surely_faster(seconds: Sequence[float], than: Sequence[float]) -> bool:
    """A sign test: whether it won more rounds than luck explains."""
    lead = sum(1 if own < other else -1 for own, other in zip(seconds, than, strict=True))
    return lead > _SURE * math.sqrt(len(seconds))


def _plan(
    history: ModelHistory,
    selection: Selection,
    selection_s: Sequence[float],
    present_s: Sequence[float],
    device: str,
) -> Record:
    """Its seconds are on the scale of the plan that it replaces."""
    ratio = median_ratio(selection_s, present_s)
    scale_s = (history.plan and history.plan.seconds) or statistics.median(present_s)
    return history.plan_for(selection, min(ratio, _JUST_AHEAD) * scale_s, device)


def _weighty(seconds: Mapping[Task, float]) -> list[Task]:
    """`seconds` are those of all a task's calls."""
    total = sum(seconds.values())
    return [task for task, s in seconds.items() if s > _LEAST_SHARE * total]


def _rivals(
    task: Task, records: list[Record], best_s: float, present: Candidate
) -> list[Candidate]:
    """Another algorithm first, then the default, which luck may have beaten, then the fastest."""
    others = []
    for record in fastest_first(records):
        ratio = (record.seconds or 0) / best_s
        if ratio < _CLOSE_ALGORITHM or record.config_id == task.default.id:
            candidate = task.candidate_of(record)
            others += [(ratio, candidate)] if candidate and candidate != present else []
    unlike = [
        c for ratio, c in others if c.algorithm != present.algorithm and ratio < _CLOSE_ALGORITHM
    ]
    default = [c for _, c in others if c == task.default]
    close = [c for ratio, c in others if ratio < _CLOSE]
    return list(dict.fromkeys((*unlike[:1], *default, *close)))[:_RIVALS]


def _winner(
    workload: Workload, candidates: list[Candidate], rounds: list[list[KernelSeconds]]
) -> Candidate:
    """The first, unless another was clearly faster in most rounds."""
    winner, least = candidates[0], _REAL_GAIN
    for candidate, found in zip(candidates[1:], rounds[1:], strict=False):
        ratios = [new[workload] / old[workload] for old, new in zip(rounds[0], found, strict=True)]
        is_steady = statistics.mean(ratio < 1 for ratio in ratios) >= _STEADY
        if is_steady and statistics.median(ratios) < least:
            winner, least = candidate, statistics.median(ratios)
    return winner
