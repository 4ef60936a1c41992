"""ConvTranspose becomes a plain Conv with a set of filters for each phase of the stride.

An output at `stride * n + phase` is reached only by some of the taps. So the convolution runs at
the input's resolution, and its sets of channels are then interleaved into pixels.

Where the phases differ in their taps, some filters are filled with zeros, which would spread a NaN
or an infinity. So would the padding, under weights that are not finite. If a run finds a NaN among
the results, it computes the ConvTranspose itself.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, quantisers, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.graph.window_rules import Slide
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim


@dataclass(frozen=True)
class _Phases:
    """Along one axis."""

    stride: int
    places: Array  # Those that the taps of the first input reach, before any padding is cut off.
    first: int  # The place of the first output.
    after: int  # The convolution's padding, with which it reaches the last.

    @property
    def shifts(self) -> Array:
        return self.places // self.stride

    @property
    def dilation(self) -> int:
        return math.gcd(*self.shifts) or 1

    @property
    def before(self) -> int:
        return int(self.shifts[-1])

    @property
    def taps(self) -> int:
        return self.before // self.dilation + 1

    @property
    def excess(self) -> int:
        """By how much the interleaved result is longer than what the taps reach."""
        return (self.after + 1) * self.stride - int(self.places[-1]) - 1


def lower_transposed_convolutions(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "ConvTranspose"):
        data, weights, *_ = nodes.operands(node)
        if not nodes.suits_templates(node) or not nodes.is_fixed(weights):
            continue
        if (known := nodes.constant(weights)) is not None and not np.isfinite(known).all():
            continue
        channels, _, *window = nodes.fixed_shape(weights)
        if channels != nodes.shape(data)[1] or channels % nodes.attribute(node, "group", 1):
            continue
        found = [_phases(node, n, taps) for n, taps in enumerate(window)]
        if None not in found:
            _expand(node, [axis for axis in found if axis])


def _phases(node: ir.Node, axis: int, taps: int) -> _Phases | None:
    sizes, outputs = (nodes.shape(v)[2:] for v in (nodes.operands(node)[0], node.outputs[0]))
    slide, size = Slide(node, axis, len(sizes), taps), sizes[axis]
    first: Dim = slide.before if slide.auto_pad == "NOTSET" else 0
    if slide.auto_pad.startswith("SAME") or "output_shape" in node.attributes:
        extra = nodes.attribute(node, "output_padding", [0] * len(sizes))[axis]
        padding = dims.maximum((size - 1) * slide.stride + slide.span + extra - outputs[axis], 0)
        first = (padding + int(slide.auto_pad != "SAME_UPPER")) // 2
    after = dims.maximum((first + outputs[axis] + slide.stride - 1) // slide.stride - size, 0)
    if not isinstance(first, int) or not isinstance(after, int) or min(first, slide.after) < 0:
        return None
    return _Phases(slide.stride, np.arange(taps) * slide.dilation, first, after)


def _expand(node: ir.Node, axes: list[_Phases]) -> None:
    rewrite, (data, weights, *bias), rank = Rewrite(node), nodes.operands(node), len(axes)
    groups, count = nodes.attribute(node, "group", 1), math.prod(axis.stride for axis in axes)
    to_last, to_first = windows.to_channels_last(rank + 2), windows.to_channels_first(rank + 2)
    source = rewrite.transpose(data, to_last)
    # A group's filters must be neighbours. So each phase has groups of its own, on its own copy.
    image = _repeated_channels(rewrite, source, count) if groups > 1 else source
    filters = _filters_by_phase(rewrite, weights, axes, groups)
    if (scales := quantisers.scales_of(weights)) is not None:
        moved = _filters_by_phase(rewrite, new_constant(scales.copy()), axes, groups)
        quantisers.set_scales(filters, np.asarray(nodes.constant(moved)))
    phases = rewrite.operator(
        "Conv",
        rewrite.transpose(image, to_first),
        filters,
        *(rewrite.operator("Tile", each, new_constant([count])) for each in bias),
        pads=[*(axis.before for axis in axes), *(axis.after for axis in axes)],
        dilations=[axis.dilation for axis in axes],
        group=groups * count if groups > 1 else 1,
    )
    phases = rewrite.transpose(phases, to_last)
    image = _interleaved(rewrite, phases, [axis.stride for axis in axes])
    has_zeros = any(axis.taps * axis.stride > len(axis.places) for axis in axes)
    is_finite = (found := quantisers.dequantised(data)) and found.numbers
    if (has_zeros and not is_finite) or weights.const_value is None:
        total = rewrite.operator("ReduceSum", _telling_channels(rewrite, node, phases))
        flag = rewrite.operator("IsNaN", total)
        image = _either(rewrite, flag, _uncropped(rewrite, node, source, axes), image)
    for n, (axis, size) in enumerate(zip(axes, nodes.shape(node.outputs[0])[2:], strict=True)):
        image = rewrite.slice(image, 1 + n, axis.first, axis.first + size)
    rewrite.finish(rewrite.transpose(image, to_first))


def _filters_by_phase(
    rewrite: Rewrite, weights: ir.Value, axes: list[_Phases], groups: int
) -> ir.Value:
    """By ordinary operators, which fold where the weights are constant."""
    channels, filters, *window = nodes.fixed_shape(weights)
    strides, taps = [axis.stride for axis in axes], [axis.taps for axis in axes]
    area, depth, count = math.prod(window), channels // groups, math.prod(strides)
    origins = np.full((*strides, *taps), area)  # The place of a zero behind each old filter.
    phases = np.ix_(*(axis.places % axis.stride for axis in axes))
    places = np.ix_(*(axis.taps - 1 - axis.shifts // axis.dilation for axis in axes))
    origins[*phases, *places] = np.arange(area).reshape(window)

    rows = rewrite.reshape(weights, (groups, depth, filters, area))
    zeros = new_constant(np.zeros((groups, depth, filters, 1), np.float32))
    rows = rewrite.operator("Concat", rows, zeros, axis=3)
    picked = rewrite.operator("Gather", rows, new_constant(origins.reshape(count, -1)), axis=3)
    by_phase = rewrite.transpose(picked, (3, 0, 2, 1, 4))
    return rewrite.reshape(by_phase, (count * groups * filters, depth, *taps))


def _repeated_channels(rewrite: Rewrite, image: ir.Value, count: int) -> ir.Value:
    *outer, channels = nodes.shape(image)
    pixels = rewrite.reshape(image, (dims.product(outer), 1, channels))
    copies = rewrite.broadcast(pixels, (dims.product(outer), count, channels))
    return rewrite.reshape(copies, (*outer, count * channels))


def _interleaved(rewrite: Rewrite, phases: ir.Value, strides: list[int]) -> ir.Value:
    (batch, *sizes, channels), rank = nodes.shape(phases), len(strides)
    outer = strides[:-1]  # The last axis's phases are in their places already.
    image = rewrite.reshape(phases, (batch, *sizes, *outer, channels // math.prod(outer)))
    image = rewrite.transpose(image, [0, *(1 + n + m for n in range(rank) for m in (0, rank))])
    larger = (size * stride for size, stride in zip(sizes, strides, strict=True))
    return rewrite.reshape(image, (batch, *larger, channels // math.prod(strides)))


def _telling_channels(rewrite: Rewrite, node: ir.Node, phases: ir.Value) -> ir.Value:
    """One filter tells for its group. Undilated, the last phase has a zero wherever any has."""
    if (weights := nodes.constant(node.inputs[1])) is None:
        return phases
    channels, filters = nodes.shape(phases)[-1], nodes.shape(node.outputs[0])[1]
    start = 0 if max(nodes.attribute(node, "dilations", [1])) > 1 else channels - filters
    bounds = (rewrite.sizes([number]) for number in (start, channels, -1, weights.shape[1]))
    return rewrite.operator("Slice", phases, *bounds)


def _uncropped(
    rewrite: Rewrite, node: ir.Node, source: ir.Value, axes: list[_Phases]
) -> list[ir.Value]:
    """The steps of the ConvTranspose itself, with channels last, and as long as the phases."""
    data = rewrite.transpose(source, windows.to_channels_first(len(axes) + 2))
    names = node.attributes.keys() & {"strides", "dilations", "group"}
    result = rewrite.operator(
        "ConvTranspose",
        data,
        *nodes.operands(node)[1:],
        pads=[0] * len(axes) + [max(-axis.excess, 0) for axis in axes],
        output_padding=[max(axis.excess, 0) for axis in axes],
        **{name: nodes.attribute(node, name) for name in sorted(names)},
    )
    return [data, result, rewrite.transpose(result, windows.to_channels_last(len(axes) + 2))]


def _either(rewrite: Rewrite, flag: ir.Value, steps: list[ir.Value], usual: ir.Value) -> ir.Value:
    """An If, into which the nodes of `steps` move. No pass sees its branches."""

    def branch(values: list[ir.Value]) -> ir.Graph:
        members = [node for value in values if (node := value.producer())]
        assert members[0].graph is not None
        members[0].graph.remove(members)
        return ir.Graph([], values[-1:], nodes=members)

    otherwise = branch([rewrite.operator("Identity", usual)])
    result = rewrite.operator("If", flag, then_branch=branch(steps), else_branch=otherwise)
    result.type, result.shape = usual.type, usual.shape
    return result
