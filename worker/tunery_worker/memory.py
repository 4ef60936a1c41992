"""The memory that the compiler child and its own children take, and the most that they may."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import psutil

from tunery_common.limits import Limits
from tunery_worker.cgroups import memory_limit

_DEFAULT_SHARE = 0.9


def memory_cap(limits: Limits, root: Path = Path("/")) -> int:
    if limits.compiler_memory_bytes:
        return limits.compiler_memory_bytes
    total = psutil.virtual_memory().total
    return int(_DEFAULT_SHARE * min(total, memory_limit(root) or total))


def takes_more_than(process: psutil.Process, cap: int) -> bool:
    """It counts memory in use. A cap on addresses would break CUDA, which reserves terabytes."""
    family = [process, *process.children(recursive=True)]

    def total(measure: Callable[[psutil.Process], int]) -> int:
        size = 0
        for member in family:
            with contextlib.suppress(psutil.Error):
                size += measure(member)
        return size

    # The first is quick, but counts twice what a fork shares with its parent.
    return (
        total(lambda member: member.memory_info().rss) > cap
        and total(lambda member: member.memory_full_info().pss) > cap
    )
