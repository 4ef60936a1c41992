"""A convolution with one filter per channel."""

from tunery_compiler.kernels.cpu.sliding import SlidingTemplate
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import Expr, Index, lanes_of
from tunery_compiler.workloads import Conv, Workload


class DepthwiseConvTemplate(SlidingTemplate[Conv]):
    name = "depthwise_conv"
    version = 2
    initial = 0.0

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Conv) and workload.is_depthwise

    def combine(
        self, buffers: Buffers, total: Expr, value: Expr, tap: Index, channel: Index
    ) -> Expr:
        weight = buffers.constants[0].load(tap * self.workload.channels + channel, lanes_of(value))
        return value * weight + total
