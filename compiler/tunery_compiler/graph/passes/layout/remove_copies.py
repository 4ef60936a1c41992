"""Removes the transposes that sinking leaves, where they move nothing or a kernel can do them."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.passes.layout.sink_transposes import transposed
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Conv

_MOST_PLANAR_CHANNELS = 4


def remove_copies(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Transpose"):
        output = node.outputs[0]
        if not all(map(nodes.has_elements, (*nodes.operands(node), output))):
            continue
        found = transposed(output)
        assert found is not None
        data, order = found
        moved = [axis for axis in order if nodes.shape(data)[axis] != 1]
        if moved == sorted(moved):
            rewrite = Rewrite(node)
            rewrite.finish(rewrite.reshape(data, nodes.shape(output)))
        elif order == windows.to_channels_last(len(order)):
            for consumer in output.consumers():
                _read_planar(consumer, data)


def _read_planar(node: ir.Node, image: ir.Value) -> None:
    """A first layer copies its image to pad it anyway, and can interleave a few channels then."""
    kernel = nodes.kernel_of(node)
    if kernel is None or not isinstance(conv := kernel.workload, Conv):
        return
    if conv.channels <= _MOST_PLANAR_CHANNELS and not conv.is_depthwise:
        kernel.workload = conv.model_copy(update={"planar_input": True})
        node.replace_input_with(0, image)
