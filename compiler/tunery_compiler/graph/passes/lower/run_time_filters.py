"""A Conv whose weights arrive at run time becomes a MatMul of its windows, for each group."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import dims

_FEWEST_FILTERS = 4  # In a group. Fewer would not repay the copy of the windows.


def lower_run_time_filters(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Conv"):
        data, weights, *_ = nodes.operands(node)
        if weights.const_value is not None or not nodes.is_fixed(weights):
            continue
        (filters, depth, *_), groups = nodes.fixed_shape(weights), nodes.attribute(node, "group", 1)
        is_worthwhile = filters >= _FEWEST_FILTERS * groups > 0 and filters % groups == 0
        if is_worthwhile and nodes.suits_templates(node) and nodes.shape(data)[1] == depth * groups:
            _lower(node, groups)


def _lower(node: ir.Node, groups: int) -> None:
    rewrite, (data, weights, *bias) = Rewrite(node), nodes.operands(node)
    (batch, _, *outputs), (filters, depth, *window) = (
        nodes.shape(node.outputs[0]),
        nodes.fixed_shape(weights),
    )
    rank, length = len(window), depth * dims.product(window)

    image = rewrite.transpose(data, windows.to_channels_last(rank + 2))
    image = rewrite.reshape(image, (*nodes.shape(image)[:-1], groups, depth))
    for n, axis in enumerate(windows.axes_of(node, window)):
        image = windows.unfolded(rewrite, image, 1 + 2 * n, axis)
    end = 2 * rank + 1  # Before it, each axis of windows is followed by that of their taps.
    image = rewrite.transpose(image, [end, 0, *range(1, end, 2), *range(2, end, 2), end + 1])
    left = rewrite.reshape(image, (groups, batch * dims.product(outputs), length))

    right = rewrite.reshape(weights, (groups, filters // groups, depth, dims.product(window)))
    right = rewrite.reshape(
        rewrite.transpose(right, (0, 3, 2, 1)), (groups, length, filters // groups)
    )
    result = rewrite.transpose(rewrite.operator("MatMul", left, right), (1, 0, 2))
    result = rewrite.reshape(result, (batch, *outputs, filters))
    if bias:
        result = rewrite.operator("Add", result, rewrite.reshape(bias[0], [filters]))
    rewrite.finish(rewrite.transpose(result, windows.to_channels_first(rank + 2)))
