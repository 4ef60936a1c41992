"""Maximum and average pooling."""

import math

from tvm import tirx

from tunery_compiler.kernels.program import Expr, Index, lanes_of, splat
from tunery_compiler.kernels.sliding import SlidingTemplate, taps_within
from tunery_compiler.kernels.template import Arguments
from tunery_compiler.kernels.workloads import Axis, Pool, Workload


class MaxPoolTemplate(SlidingTemplate[Pool]):
    name = "max_pool"
    version = 2
    initial = -math.inf

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.operator == "max_pool"

    def combine(
        self, arguments: Arguments, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        return tirx.Max(value, total)


class AveragePoolTemplate(SlidingTemplate[Pool]):
    name = "average_pool"
    version = 2
    initial = 0.0

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.operator == "average_pool"

    def combine(
        self, arguments: Arguments, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        return total + value

    def conclude(self, total: Expr, y: Index, x: Index) -> Expr:
        count = self._counted(self.workload.y, y) * self._counted(self.workload.x, x)
        return total / splat(tirx.Cast("float32", count), lanes_of(total))

    def _counted(self, axis: Axis, output: Index) -> Expr:
        if self.workload.counts_padding:
            return taps_within(axis, output, -axis.before, axis.size + axis.after)[1]
        return taps_within(axis, output, 0, axis.size)[1]
