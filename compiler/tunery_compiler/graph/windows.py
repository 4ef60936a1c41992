"""What convolution and pooling nodes share: a window's geometry, and the change of layout."""

from collections.abc import Sequence

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Axis

RANKS = (3, 4)  # Signals and images.


def window_axes(node: ir.Node, kernel: Sequence[int]) -> tuple[Axis, Axis]:
    sizes, outputs = nodes.shape(nodes.operands(node)[0])[2:], nodes.shape(node.outputs[0])[2:]
    rank = len(sizes)
    strides = nodes.attribute(node, "strides", [1] * rank)
    dilations = nodes.attribute(node, "dilations", [1] * rank)
    pads = nodes.attribute(node, "pads", [0] * 2 * rank)
    auto_pad = nodes.attribute(node, "auto_pad", "NOTSET")

    axes = [Axis(size=1, outputs=1)]
    for n in range(rank):
        before, after = pads[n], pads[n + rank]
        if auto_pad.startswith("SAME"):
            reach = (outputs[n] - 1) * strides[n] + (kernel[n] - 1) * dilations[n] + 1
            total = max(reach - sizes[n], 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        axes.append(
            Axis(
                size=sizes[n],
                kernel=kernel[n],
                stride=strides[n],
                dilation=dilations[n],
                before=before,
                after=after,
                outputs=outputs[n],
            )
        )
    return axes[-2], axes[-1]


def to_channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last_kernel(rewrite: Rewrite, node: ir.Node, kernel: nodes.KernelOp) -> ir.Value:
    """The kernel between two transposes, which mostly cancel against their neighbours'."""
    batch, channels, *sizes = nodes.shape(node.outputs[0])
    rank = len(sizes) + 2
    data = nodes.operands(node)[0]
    earlier = nodes.producer(data, "Transpose")
    if earlier and list(nodes.attribute(earlier, "perm", [])) == to_channels_first(rank):
        image = nodes.operands(earlier)[0]
    else:
        image = rewrite.transpose(data, to_channels_last(rank))
    result = rewrite.kernel(kernel, [image], (batch, *sizes, channels))
    return rewrite.transpose(result, to_channels_first(rank))
