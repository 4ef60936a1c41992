"""Maximum and average pooling, local or global, become channels-last kernels."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers, windows
from tunery_compiler.graph.conditions import require_at_most
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Pool
from tunery_compiler.workloads.dtypes import DTypes


def lower_pooling(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "ReduceMean"):
        if nodes.suits_templates(node) and _averages_images(node):
            rewrite = Rewrite(node)
            pooled = rewrite.operator("GlobalAveragePool", nodes.operands(node)[0])
            rewrite.finish(rewrite.reshape(pooled, nodes.shape(node.outputs[0])))
    for node in nodes.find(graph, "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"):
        is_typed = nodes.suits_templates(node) or quantisers.suits_byte_templates(node)
        if is_typed and len(nodes.shape(node.outputs[0])) in windows.RANKS:
            _lower(node)


def _averages_images(node: ir.Node) -> bool:
    """PyTorch exports global pooling like this. An input would have to be transposed first."""
    data = nodes.operands(node)[0]
    is_pooling = len(nodes.shape(data)) == 4 and nodes.reduced_axes(node) == [2, 3]
    return is_pooling and not data.is_graph_input()


def _lower(node: ir.Node) -> None:
    data, own = nodes.operands(node)[0], KernelSizes()
    batch, channels, *sizes = nodes.shape(data)
    if not isinstance(channels, int):
        return
    for size in sizes:
        require_at_most(node, 1, size, "the image is empty")
    y, x = windows.window_axes(node, nodes.attribute(node, "kernel_shape"), own)
    is_max, counts_padding = "Max" in node.op_type, bool(nodes.attribute(node, "count_include_pad"))
    # The average of bytes is dequantised afterwards, unless zeros of padding count in it.
    source = quantisers.per_tensor(quantisers.dequantised(data))
    if is_max or (counts_padding and (y.leaves_image or x.leaves_image)):
        source = None
    if source and source.data.dtype == ir.DataType.UINT8:
        data = source.data
    pool = Pool(
        operator="max_pool" if is_max else "average_pool",
        batch=own.name("batch", batch),
        y=y,
        x=x,
        channels=channels,
        counts_padding=counts_padding,
        dtypes=DTypes(inputs=nodes.dtype(data), outputs=nodes.dtype(node.outputs[0])),
    )
    rewrite, kernel = Rewrite(node), nodes.KernelOp(pool, sizes=own.values)
    result = windows.channels_last_kernel(rewrite, node, data, kernel)
    if source and data is source.data:
        zero = rewrite.operator("Cast", source.zero, to=ir.DataType.FLOAT)
        result = rewrite.operator("Mul", rewrite.operator("Sub", result, zero), source.scale)
    rewrite.finish(result)
