"""The sizes at which kernels for a workload are compared."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tunery_compiler.workloads.dims import typical
from tunery_compiler.workloads.workload import Workload

Work = TypeVar("Work", bound=Workload)

# How many times the typical size's work the others have.
_SMALL, _LARGE, _LEAST_LARGE = 1 / 5, 16, 2
_MOST_WORK = 2e8  # Operations, or a few milliseconds. More would slow the trials.
_OPERATIONS_PER_ELEMENT = 32  # A core makes so many while it moves one.


class Sample(NamedTuple):
    sizes: tuple[int, ...]  # One for each symbol.
    weight: float


def samples_of(workload: Workload) -> list[Sample]:
    """The typical sizes, which weigh as much as two others, and then odd ones, small and large.

    A decoder's step weighs as much as the typical sizes.
    """
    usual = tuple(symbol.typical for symbol in workload.symbols)
    weights = {usual: 2}
    if usual:
        work = _work(sized(workload, usual))
        degree = max(math.log2(_work(sized(workload, (2 * n for n in usual))) / work), 1)
        large = min(_MOST_WORK / work, _LARGE)
        for growth in (_SMALL, large) if large >= _LEAST_LARGE else (_SMALL,):
            sizes = tuple(int(n * growth ** (1 / degree)) | 1 for n in usual)
            if sized(workload, sizes).has_work:
                weights.setdefault(sizes, 1)
        if workload.takes_steps:
            weights.setdefault((1,) * len(usual), 2)
    return [Sample(sizes, weight / sum(weights.values())) for sizes, weight in weights.items()]


def sized(workload: Work, sizes: Iterable[int]) -> Work:
    return workload.at(dict(zip(workload.symbols, sizes, strict=True)).__getitem__)


def _work(workload: Workload) -> float:
    signature = workload.signature
    moved = sum(typical(each.size) for each in (*signature.inputs, *signature.outputs))
    return max(workload.operations or 0, _OPERATIONS_PER_ELEMENT * moved, 1)
