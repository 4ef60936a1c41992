"""The shapes that sliding windows give at open sizes."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_at_most, require_equal
from tunery_compiler.graph.shape_rules import Sizes, rule
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

POOLS = ("MaxPool", "AveragePool", "LpPool")


class Slide:
    """What a node's attributes say about one of its `rank` spatial axes."""

    def __init__(self, node: ir.Node, axis: int, rank: int, taps: Dim) -> None:
        self.auto_pad: str = nodes.attribute(node, "auto_pad", "NOTSET")
        self.stride: int = nodes.attribute(node, "strides", [1] * rank)[axis]
        self.dilation: int = nodes.attribute(node, "dilations", [1] * rank)[axis]
        self.span = (taps - 1) * self.dilation + 1
        pads = nodes.attribute(node, "pads", [0] * 2 * rank)
        self.before: int = pads[axis]
        self.after: int = pads[axis + rank]
        self._rounds_up = nodes.attribute(node, "ceil_mode")
        # Runtimes round a pool's count towards zero, so that a lone window may overhang.
        self._overhang = self.stride - 1 if node.op_type in POOLS else 0

    def windows(self, size: Dim) -> Dim:
        starts = size if self.auto_pad.startswith("SAME") else self._room(size) + 1
        if self._rounds_up:  # The last may overhang, but none starts in the padding at the end.
            starts = dims.minimum(starts + self.stride - 1, self.before + size)
        elif self._overhang and starts != size and not dims.is_at_most(0, self._room(1)):
            starts = dims.maximum(starts, 1)
        return (starts + self.stride - 1) // self.stride

    def slack(self, size: Dim) -> Dim:
        """It is negative if there is no first window."""
        is_padded = self.auto_pad.startswith("SAME")
        return size - 1 if is_padded else dims.minimum(size - 1, self._room(size) + self._overhang)

    def _room(self, size: Dim) -> Dim:
        return self.before + size + self.after - self.span


def _slides(node: ir.Node, window: Shape) -> list[Slide]:
    return [Slide(node, axis, len(window), taps) for axis, taps in enumerate(window)]


def _windows(node: ir.Node, sizes: Shape, window: Shape) -> list[Dim]:
    pairs = list(zip(_slides(node, window), sizes, strict=True))
    for slide, size in pairs:
        require_at_most(node, 0, slide.slack(size), "the window exceeds the input")
    return [slide.windows(size) for slide, size in pairs]


@rule("Conv", "ConvInteger", "QLinearConv")
def _convolution(node: ir.Node, shape: Shape) -> list[Sizes]:
    weights = nodes.operands(node)[3 if node.op_type == "QLinearConv" else 1]
    filters, depth, *window = nodes.shape(weights)
    channels = depth * nodes.attribute(node, "group", 1)
    require_equal(node, shape[1], channels, "the channels do not match")
    return [[shape[0], filters, *_windows(node, shape[2:], tuple(window))]]


@rule(*POOLS)
def _pooling(node: ir.Node, shape: Shape) -> list[Sizes]:
    window = tuple(nodes.attribute(node, "kernel_shape"))
    return [[*shape[:2], *_windows(node, shape[2:], window)]] * len(node.outputs)


@rule("ConvTranspose")
def _transposed_convolution(node: ir.Node, shape: Shape) -> list[Sizes]:
    channels, filters, *window = nodes.shape(nodes.operands(node)[1])
    require_equal(node, shape[1], channels, "the channels do not match")
    extras, sizes = nodes.attribute(node, "output_padding", [0] * len(window)), []
    for slide, count, extra in zip(_slides(node, tuple(window)), shape[2:], extras, strict=True):
        whole = (count - 1) * slide.stride + slide.span + extra
        is_same = slide.auto_pad.startswith("SAME")
        cropped = whole - slide.before - slide.after
        sizes.append(dims.minimum(whole, count * slide.stride) if is_same else cropped)
        require_at_most(node, 1, dims.minimum(count, sizes[-1]), "the result would be empty")
    sizes = list(nodes.attribute(node, "output_shape", sizes))[-len(window) :]
    return [[shape[0], filters * nodes.attribute(node, "group", 1), *sizes]]


@rule("STFT")
def _frames(node: ir.Node, shape: Shape) -> list[Sizes]:
    window = [*node.inputs, None][2]
    step = nodes.fixed_setting(node, 1)
    length = nodes.setting(node, 3, "", nodes.shape(window) if window else shape[1:2])
    if len(shape) not in (2, 3) or not (step and length) or step[0] < 1:
        return []
    require_at_most(node, length[0], shape[1], "the frames do not fit the signal")
    bins = length[0] // 2 + 1 if nodes.attribute(node, "onesided", 1) else length[0]
    return [[shape[0], (shape[1] - length[0]) // step[0] + 1, bins, 2]]
