"""Maximum and average pooling, local or global, become channels-last kernels."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.conditions import require_at_most
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Pool


def lower_pooling(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "ReduceMean"):
        if nodes.suits_templates(node) and _averages_images(node):
            rewrite = Rewrite(node)
            pooled = rewrite.operator("GlobalAveragePool", nodes.operands(node)[0])
            rewrite.finish(rewrite.reshape(pooled, nodes.shape(node.outputs[0])))
    for node in nodes.find(graph, "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"):
        if nodes.suits_templates(node) and len(nodes.shape(node.outputs[0])) in windows.RANKS:
            _lower(node)


def _averages_images(node: ir.Node) -> bool:
    """PyTorch exports global pooling like this."""
    return len(nodes.shape(nodes.operands(node)[0])) == 4 and nodes.reduced_axes(node) == [2, 3]


def _lower(node: ir.Node) -> None:
    data, own = nodes.operands(node)[0], KernelSizes()
    batch, channels, *sizes = nodes.shape(data)
    if not isinstance(channels, int):
        return
    for size in sizes:
        require_at_most(node, 1, size, "the image is empty")
    y, x = windows.window_axes(node, nodes.attribute(node, "kernel_shape"), own)
    pool = Pool(
        operator="max_pool" if "Max" in node.op_type else "average_pool",
        batch=own.name("batch", batch),
        y=y,
        x=x,
        channels=channels,
        counts_padding=bool(nodes.attribute(node, "count_include_pad")),
    )
    rewrite, kernel = Rewrite(node), nodes.KernelOp(pool, sizes=own.values)
    rewrite.finish(windows.channels_last_kernel(rewrite, node, data, kernel))
