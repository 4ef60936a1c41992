"""What convolution and pooling nodes share: a window's geometry, and the change of layout."""

from collections.abc import Sequence

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.kernel_sizes import USUAL_SIDES, KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.graph.window_rules import Slide
from tunery_compiler.workloads import Axis, dims
from tunery_compiler.workloads.dims import Dim

RANKS = (3, 4)  # Signals and images.


def window_axes(node: ir.Node, kernel: Sequence[int] | None, own: KernelSizes) -> tuple[Axis, Axis]:
    """With no `kernel`, the window is the whole image."""
    sizes, results = nodes.shape(nodes.operands(node)[0])[2:], nodes.shape(node.outputs[0])[2:]
    axes = [Axis(size=1, outputs=1)]
    for n, name in enumerate(("height", "width")[-len(sizes) :]):
        slide = Slide(node, n, len(sizes), kernel[n] if kernel else 1)
        padding = (
            slide.span - 1 if slide.auto_pad.startswith("SAME") else slide.before + slide.after
        )
        size = own.name(name, sizes[n], dims.typical(slide.span - padding), USUAL_SIDES)
        outputs = results[n] if dims.is_fixed(size) else None
        axes.append(_axis(node, n, size, size if kernel is None else kernel[n], outputs))
    return axes[-2], axes[-1]


def axes_of(node: ir.Node, kernel: Sequence[int]) -> list[Axis]:
    """All of them, in the graph's own sizes."""
    sizes, results = nodes.shape(nodes.operands(node)[0])[2:], nodes.shape(node.outputs[0])[2:]
    return [
        _axis(node, n, *axis) for n, axis in enumerate(zip(sizes, kernel, results, strict=True))
    ]


def _axis(node: ir.Node, axis: int, size: Dim, taps: Dim, outputs: Dim | None) -> Axis:
    slide = Slide(node, axis, len(nodes.shape(node.outputs[0])) - 2, taps)
    outputs = slide.windows(size) if outputs is None else outputs
    before: Dim = slide.before
    after: Dim = slide.after
    if slide.auto_pad.startswith("SAME"):
        total = dims.maximum((outputs - 1) * slide.stride + slide.span - size, 0)
        before = total // 2 if slide.auto_pad == "SAME_UPPER" else total - total // 2
        after = total - before
    return Axis(
        size=size,
        kernel=taps,
        stride=slide.stride,
        dilation=slide.dilation,
        before=before,
        after=after,
        outputs=outputs,
    )


def is_pointwise(*axes: Axis) -> bool:
    """Whether each output reads just the input at its own place."""
    return all(a.kernel == a.stride == 1 and a.before == 0 and a.size == a.outputs for a in axes)


def unfolded(rewrite: Rewrite, value: ir.Value, position: int, axis: Axis) -> ir.Value:
    """One axis becomes two: the windows, and the taps of each. The padding is zeros."""
    shape = nodes.shape(value)
    end = axis.reach - axis.before
    return rewrite.own(
        nodes.UNFOLD,
        [value, rewrite.sizes([axis.before, axis.outputs, axis.kernel])],
        (*shape[:position], axis.outputs, axis.kernel, *shape[position + 1 :]),
        axis=position,
        stride=axis.stride,
        dilation=axis.dilation,
        is_padded=int(not (dims.is_at_most(axis.before, 0) and dims.is_at_most(end, axis.size))),
    )


def to_channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last_kernel(
    rewrite: Rewrite,
    node: ir.Node,
    data: ir.Value,
    kernel: nodes.KernelOp,
    others: Sequence[ir.Value] = (),
) -> ir.Value:
    """The kernel between two transposes, which mostly cancel against their neighbours'."""
    batch, channels, *sizes = nodes.shape(node.outputs[0])
    rank = len(sizes) + 2
    earlier = nodes.producer(data, "Transpose")
    if earlier and list(nodes.attribute(earlier, "perm", [])) == to_channels_first(rank):
        image = nodes.operands(earlier)[0]
    else:
        image = rewrite.transpose(data, to_channels_last(rank))
    result = rewrite.kernel(kernel, [image, *others], (batch, *sizes, channels))
    return rewrite.transpose(result, to_channels_first(rank))
