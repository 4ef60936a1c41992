"""A workload's open sizes, as its kernel gets them."""

from typing import Any

from tvm import tirx

from tunery_compiler.tir.program import Index, Program, as_index, larger, smaller
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.dims import Dim, Operations, evaluate

_ON_INDICES: Operations = {
    "quotient": lambda total, size: total // larger(size, 1),
    "min": smaller,
    "max": larger,
    "broadcast": lambda one, other: tirx.Select(tirx.EQ(one, as_index(1)), other, one),
}


class Sizes:
    """Adds a parameter for each of the workload's symbols. Fixed sizes stay ints."""

    def __init__(self, program: Program, workload: Workload) -> None:
        self._values = {symbol: program.size(symbol.name) for symbol in workload.symbols}
        # With an `Index` in place of each `Dim`.
        self.workload: Any = workload.at(self._values.__getitem__, _ON_INDICES)

    def of(self, dim: Dim) -> Index:
        return evaluate(dim, self._values.__getitem__, _ON_INDICES)
