"""Conv with constant weights becomes a channels-last kernel. Its bias becomes an Add."""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.kernel_sizes import USUAL_AREAS, KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Conv, Dense, dims


def lower_convolutions(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Conv"):
        data, filters, *bias = nodes.operands(node)
        weights = nodes.constant(filters)
        if weights is None or weights.ndim not in windows.RANKS or not nodes.suits_templates(node):
            continue
        if not np.isfinite(weights).all():  # Winograd's transform of them would be all NaN.
            continue
        rewrite = Rewrite(node)
        batch, channels, *sizes = nodes.shape(data)
        if not isinstance(channels, int):  # The weights leave them no choice.
            channels = weights.shape[1] * nodes.attribute(node, "group", 1)
            data = rewrite.reshape(data, (batch, channels, *sizes))
        result = windows.channels_last_kernel(
            rewrite, node, data, convolution_kernel(node, channels, weights)
        )
        if bias:
            per_channel = rewrite.reshape(bias[0], (len(weights),) + (1,) * (weights.ndim - 2))
            result = rewrite.operator("Add", result, per_channel)
        rewrite.finish(result)


def convolution_kernel(node: ir.Node, channels: int, weights: Array) -> nodes.KernelOp:
    (batch, _, *sizes), own = nodes.shape(nodes.operands(node)[0]), KernelSizes()
    filters, depth, *window = weights.shape
    groups = nodes.attribute(node, "group", 1)
    if depth * groups != channels or filters % groups:
        given = f"{channels} channels with {groups} group(s) of weights {list(weights.shape)}"
        raise nodes.invalid(node, given, "the channels do not match")
    y, x = windows.window_axes(node, window, own)
    weights = weights.reshape(filters, depth, -1, window[-1]).transpose(2, 3, 1, 0)
    if groups == 1 and windows.is_pointwise(y, x):
        rows = own.name("rows", batch * dims.product(sizes), bases=USUAL_AREAS)
        dense = Dense(rows=rows, depth=channels, columns=filters)
        return nodes.KernelOp(dense, weights[0, 0], own.values)
    batch = own.name("batch", batch)
    conv = Conv(batch=batch, y=y, x=x, channels=channels, filters=filters, groups=groups)
    return nodes.KernelOp(conv, weights, own.values)
