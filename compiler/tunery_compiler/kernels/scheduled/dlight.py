"""A GPU's kernel for any workload: its definition, under the first of DLight's rules that fits."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from tvm.s_tir.dlight import gpu as rules

from tunery_compiler.codegen.gpu_rules import by_rules
from tunery_compiler.kernels.scheduled import definitions
from tunery_compiler.kernels.scheduled.gpu_tiles import FEWEST_ROWS, GpuTilesTemplate
from tunery_compiler.kernels.scheduled.template import DefinedTemplate
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.workloads import Attention, Conv, Dense, MatMul, RowWise, Workload, dims
from tunery_compiler.workloads.signature import fixed

_FEWEST_THREADS_PER_ROW = 64  # Under the rule for reductions. Each sums its own share.
_LAUNCH_CYCLES, _STEPS_PER_CYCLE = 2000, 500  # Only to weigh workloads against each other.


class DLightTemplate(DefinedTemplate[Workload]):
    name = "dlight"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return True

    def space(self) -> Iterable[Knobs]:
        """The plain one has a thread for each result. It serves if the other fails its trial."""
        return [{"plain": 0}, {"plain": 1}] if self._rules() else [{"plain": 1}]

    def estimate(self, knobs: Knobs) -> float:
        if GpuTilesTemplate.serves(self.workload, self.target):
            return math.inf
        steps = math.prod(fixed([*self.workload.output_shape, _depth(self.workload)]))
        return (_LAUNCH_CYCLES + steps / _STEPS_PER_CYCLE) * (1 + knobs["plain"])

    def define(self, knobs: Knobs) -> list[Any]:
        as_product = isinstance(self.workload, Conv) and self.workload.groups == 1
        sums = self.sums
        if isinstance(self.workload, RowWise) and not knobs["plain"]:
            sums = dataclasses.replace(sums, longest=sums.longest * _FEWEST_THREADS_PER_ROW)
        return definitions.define(
            self.workload, sums, self.computes_in, as_product and not knobs["plain"]
        )

    def scheduled(self, knobs: Knobs) -> Any:
        chosen = [] if knobs["plain"] else self._rules()
        return by_rules(self.unscheduled(knobs), chosen, self.target)

    def _rules(self) -> list[Any]:
        work = self.workload
        if isinstance(work, RowWise):
            return [rules.GeneralReduction()]
        if isinstance(work, Dense | MatMul) or (isinstance(work, Conv) and work.groups == 1):
            rows = (
                work.rows if isinstance(work, Dense | MatMul) else math.prod(work.output_shape[:3])
            )
            return [rules.Matmul()] if dims.least(rows) >= FEWEST_ROWS else [rules.Reduction()]
        return []


def _depth(work: Workload) -> dims.Dim:
    if isinstance(work, Attention):
        return 2 * work.keys
    return work.depth if isinstance(work, MatMul) else math.prod((work.weight_shape or ())[:-1])
