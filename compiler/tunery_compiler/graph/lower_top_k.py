"""TopK becomes a routine. TVM's own would call a sorting library that artifacts do not have."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.kernels.top_k import TopK


def lower_top_k(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "TopK"):
        data, values = nodes.operands(node)[0], node.outputs[0]
        if data.dtype is None or not (nodes.has_elements(data) and nodes.has_elements(values)):
            continue
        rewrite, sizes = Rewrite(node), nodes.shape(values)
        order = list(range(len(sizes)))
        axis = nodes.attribute(node, "axis", -1)
        order[axis], order[-1] = order[-1], order[axis]
        shape = [sizes[position] for position in order]
        results = rewrite.routine(
            TopK(largest=bool(nodes.attribute(node, "largest", 1))),
            [rewrite.transpose(data, order)],
            [(shape, data.dtype), (shape, ir.DataType.INT64)],
        )
        rewrite.finish(*(rewrite.transpose(result, order) for result in results))
