"""What changing sizes cost an artifact. Each function wants a process that has run nothing else."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

import tunery
from tunery.arrays import Array
from tunery_compiler.measuring.timing import timed

_Calls = Sequence[Mapping[str, Array]]


def first_calls(artifact: Path, calls: _Calls, growing: bool) -> list[float]:
    """For each new size but the first, which warms up: its first call's time over its second's."""
    run = tunery.load(artifact).run
    distinct = {tuple(array.shape for array in each.values()): each for each in calls}
    ordered = sorted(distinct.values(), key=_elements, reverse=not growing)
    return [timed(run, inputs) / timed(run, inputs) for inputs in ordered][1:]


def _elements(inputs: Mapping[str, Array]) -> int:
    return sum(array.size for array in inputs.values())


def resident_bytes(artifact: Path, calls: _Calls, count: int) -> list[int]:
    """After each tenth of `count` calls, drawn from `calls`."""
    run, draw, readings = tunery.load(artifact).run, random.Random(0), []
    for _ in range(10):
        for inputs in draw.choices(calls, k=count // 10):
            run(inputs)
        readings.append(psutil.Process().memory_info().rss)
    return readings
