"""3-D convolutions and pooling become 2-D ones, on channels-last data.

Across height and width, the planes of a volume are a batch of images. Along the depth, it is one
image with a line for each plane. Pooling takes one step of each kind. A convolution takes the
planes under its window as more channels, or with groups adds up a convolution for each.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import Axis

_RANK = 5
# The two axes that a 2-D node slides along. The fourth has a window of 1.
_ACROSS, _ALONG_DEPTH = (1, 2), (0, 3)


def lower_volumes(graph: ir.Graph) -> None:
    pools = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    for node in nodes.find(graph, "Conv", *pools):
        if not nodes.suits_templates(node) or len(nodes.shape(node.outputs[0])) != _RANK:
            continue
        data, *parameters = nodes.operands(node)
        weights = nodes.constant(parameters[0]) if parameters else None
        if parameters and (weights is None or not np.isfinite(weights).all()):
            continue
        rewrite = Rewrite(node)
        volume = rewrite.transpose(data, windows.to_channels_last(_RANK))
        if weights is None:
            result = _pooled(rewrite, node, volume)
        else:
            result = _convolved(rewrite, node, volume, weights)
        batch, channels, *sizes = nodes.shape(node.outputs[0])
        result = rewrite.reshape(result, (batch, *sizes, channels))
        rewrite.finish(rewrite.transpose(result, windows.to_channels_first(_RANK)))


def _pooled(rewrite: Rewrite, node: ir.Node, volume: ir.Value) -> ir.Value:
    (batch, depth, *_, channels), window = (
        nodes.shape(volume),
        nodes.attribute(node, "kernel_shape"),
    )
    if window is None:
        return _in_2d(rewrite, node, volume, _ALONG_DEPTH)
    z, y, x = windows.axes_of(node, window)
    if not windows.is_pointwise(y, x):
        planes = _in_2d(rewrite, node, volume, _ACROSS)
        volume = rewrite.reshape(planes, (batch, depth, y.outputs, x.outputs, channels))
    return volume if windows.is_pointwise(z) else _in_2d(rewrite, node, volume, _ALONG_DEPTH)


def _convolved(rewrite: Rewrite, node: ir.Node, volume: ir.Value, weights: Array) -> ir.Value:
    bias, (z, y, x) = nodes.operands(node)[2:], windows.axes_of(node, weights.shape[2:])
    if windows.is_pointwise(y, x):
        return _in_2d(rewrite, node, volume, _ALONG_DEPTH, new_constant(weights[..., 0]), *bias)
    taps = weights.shape[2]
    step = taps if nodes.attribute(node, "group", 1) == 1 else 1
    terms = []
    for first in range(0, taps, step):
        some = z.model_copy(update={"kernel": step, "before": z.before - first * z.dilation})
        filters = weights[:, :, first : first + step].swapaxes(1, 2)
        filters = filters.reshape(len(weights), -1, *weights.shape[3:])
        parameters = [new_constant(filters), *(() if first else bias)]
        terms.append(_in_2d(rewrite, node, _stacked(rewrite, volume, some), _ACROSS, *parameters))
    return functools.reduce(functools.partial(rewrite.operator, "Add"), terms)


def _stacked(rewrite: Rewrite, volume: ir.Value, z: Axis) -> ir.Value:
    """A plane for each window, with the channels of all its taps."""
    if windows.is_pointwise(z):
        return volume
    batch, _, height, width, channels = nodes.shape(volume)
    taps_last = rewrite.transpose(windows.unfolded(rewrite, volume, 1, z), (0, 1, 3, 4, 2, 5))
    return rewrite.reshape(taps_last, (batch, z.outputs, height, width, z.kernel * channels))


def _in_2d(
    rewrite: Rewrite, node: ir.Node, volume: ir.Value, axes: Sequence[int], *parameters: ir.Value
) -> ir.Value:
    """The node along two of its axes. The result is a channels-last image."""
    settings: dict[str, Any] = {
        name: [[*nodes.attribute(node, name), 1][axis] for axis in axes]
        for name in ("kernel_shape", "strides", "dilations")
        if name in node.attributes
    }
    if pads := nodes.attribute(node, "pads"):
        settings["pads"] = [[*side, 0][axis] for side in (pads[:3], pads[3:]) for axis in axes]
    batch, depth, height, width, channels = nodes.shape(volume)
    sizes = (batch * depth, height, width) if axes == _ACROSS else (batch, depth, height * width)
    image = rewrite.reshape(volume, (*sizes, channels))
    image = rewrite.transpose(image, windows.to_channels_first(4))
    result = rewrite.like_old([image, *parameters], **settings)[0]
    return rewrite.transpose(result, windows.to_channels_last(4))
