"""A convolution in groups so narrow that a matrix product would leave its registers idle.

It runs like a depthwise convolution, once for each input channel of a group, which is spread over
the group's lanes.
"""

from collections.abc import Iterator

from tunery_compiler.kernels.cpu.depthwise_conv import DepthwiseConvTemplate
from tunery_compiler.tir.lanes import shuffled
from tunery_compiler.tir.program import Expr, Index, Memory, Program, splat
from tunery_compiler.workloads import Conv, Workload

_WIDTHS = (2, 4, 8, 16)  # Each divides a vector or is made of whole ones, on every target.


class GroupedConvTemplate(DepthwiseConvTemplate):
    name = "grouped_conv"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return (
            isinstance(workload, Conv)
            and not workload.planar_input
            and workload.groups > 1
            and workload.channels == workload.filters
            and workload.channels // workload.groups in _WIDTHS
        )

    @property
    def depth(self) -> int:
        return self.workload.channels // self.workload.groups

    def layers(self, program: Program) -> Iterator[Index]:
        if self.depth < self.target.lanes:  # A shuffle's lanes must be constants.
            yield from range(self.depth)
        else:
            with program.loop("layer", self.depth) as layer:
                yield layer

    def load(self, image: Memory, pixel: Index, channel: Index, lanes: int, layer: Index) -> Expr:
        at, depth = pixel * self.workload.channels, self.depth
        if depth < self.target.lanes:
            spread = [lane // depth * depth + layer for lane in range(lanes)]
            return shuffled(image.load(at + channel, lanes), spread)
        return splat(image.load(at + channel // depth * depth + layer), lanes)
