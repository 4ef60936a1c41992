"""A workload's open sizes, as its kernel gets them."""

from typing import Any

from tunery_compiler.tir.program import Index, Program, larger, smaller
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.dims import Dim, Operations, evaluate


class Sizes:
    """Adds a parameter for each of the workload's symbols. Fixed sizes stay ints."""

    def __init__(self, program: Program, workload: Workload) -> None:
        self._value_of = {each: program.size(each.name) for each in workload.symbols}.__getitem__
        self._operations: Operations = {
            "quotient": lambda total, size: program.let(total // larger(size, 1)),
            "min": lambda *sizes: program.let(smaller(*sizes)),
            "max": lambda *sizes: program.let(larger(*sizes)),
            "broadcast": lambda *sizes: program.let(larger(*sizes) * smaller(smaller(*sizes), 1)),
        }
        # With an `Index` in place of each `Dim`.
        self.workload: Any = workload.at(self._value_of, self._operations)

    def of(self, dim: Dim) -> Index:
        return evaluate(dim, self._value_of, self._operations)
