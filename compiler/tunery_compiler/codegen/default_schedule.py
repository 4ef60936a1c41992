"""A schedule for every kernel that has no template: vectorised, or DLight's on a GPU."""

import contextlib
import math
from typing import Any

from tvm import s_tir, tirx
from tvm.error import InternalError
from tvm.s_tir import dlight

from tunery_compiler.codegen.gpu_rules import by_rules
from tunery_compiler.target import Target
from tunery_compiler.tir.functions import ON_GPU, SCHEDULED, within_threads

_SPATIAL = tirx.IterVar.DataPar
_LEAST_PARALLEL_WORK = 16_384  # Elements. Below it, waking the other threads costs more.


def schedule_by_default(function: Any, target: Target) -> Any:
    if SCHEDULED not in function.attrs:  # It is written as it shall run.
        return function
    if ON_GPU in function.attrs:
        # Threads that share a sum pass values to each other, which not every type allows.
        is_float = str(function.params[-1].dtype) in ("float32", "float64")
        return by_rules(function, [dlight.gpu.Reduction()] if is_float else [], target)
    if isinstance(function.body, s_tir.SBlockRealize) and function.body.block.name_hint == "root":
        # If one of TVM's own checks fails, the schedule is past trusting, and the plain loops stay.
        with contextlib.suppress(InternalError):
            function = _scheduled(function, target)
    return within_threads(function, target)


def _scheduled(function: Any, target: Target) -> Any:
    schedule = s_tir.Schedule(function)
    (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
    # A step that TVM refuses changes nothing, and each that it takes keeps the meaning.
    with contextlib.suppress(s_tir.ScheduleError):
        _vectorise(schedule, block, target)
    return schedule.mod["main"]


def _extents(schedule: Any, block: Any) -> list[int] | None:
    """Those of the block's loops, if all are fixed and each is one of its axes."""
    extents = [schedule.get(loop).extent for loop in schedule.get_loops(block)]
    is_plain = len(extents) == len(schedule.get(block).iter_vars) > 0
    if is_plain and all(isinstance(extent, tirx.IntImm) for extent in extents):
        return [extent.value for extent in extents]
    return None


def _vectorise(schedule: Any, block: Any, target: Target) -> None:
    extents = _extents(schedule, block)
    if not extents:
        return
    statement = schedule.get(block)
    spatial: list[tuple[Any, Any, int]] = []
    summed: list[tuple[Any, Any, int]] = []
    for loop, axis, extent in zip(
        schedule.get_loops(block), statement.iter_vars, extents, strict=True
    ):
        if extent > 1:
            (spatial if axis.iter_type == _SPATIAL else summed).append((loop, axis.var, extent))
    if not spatial and not summed:
        return
    along_rows = bool(summed) and (not spatial or _reads_along(statement, summed[-1][1]))
    loop, _, extent = (summed if along_rows else spatial)[-1]
    lanes = math.gcd(extent, target.lanes)
    dtype = str(statement.writes[0].source.dtype)
    is_float = dtype == "float32" or (dtype == "float64" and bool(summed))  # As long sums are.
    outer = [loop for loop, _, _ in spatial]
    if lanes >= 4 and is_float:  # LLVM vectorises what is left.
        rest, inner = schedule.split(loop, [None, lanes])
        if along_rows:
            # Each lane sums its own share, and the block is left to add up the lanes.
            partial = schedule.rfactor(inner, -1)
            schedule.vectorize(schedule.get_loops(partial)[-1])
            return
        outer[-1] = rest
        schedule.reorder(*outer, *(loop for loop, _, _ in summed), inner)
        schedule.vectorize(inner)
    if outer and target.threads > 1 and math.prod(extents) >= _LEAST_PARALLEL_WORK:
        schedule.parallel(schedule.fuse(*outer[:2]) if len(outer) > 2 else outer[0])


def _reads_along(statement: Any, variable: Any) -> bool:
    """Whether `variable` runs through consecutive memory in everything that the block reads."""
    return all(read.region and read.region[-1].min.same_as(variable) for read in statement.reads)
