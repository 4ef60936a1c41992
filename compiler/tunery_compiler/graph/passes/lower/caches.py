"""A decoder's cache grows by a Concat. That becomes a copy of whole heads."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.kernels.routines.append import Append
from tunery_compiler.workloads import dims


def lower_caches(graph: ir.Graph) -> None:
    for node in list(nodes.find(graph, "Concat")):
        parts, (result,) = nodes.operands(node), node.outputs
        if len(parts) != 2 or not all(map(nodes.has_elements, (*parts, result))):
            continue
        shape = nodes.shape(result)
        is_cache = parts[0].is_graph_input() and result.is_graph_output() and len(shape) == 4
        if is_cache and nodes.attribute(node, "axis") in (2, -2) and dims.is_fixed(shape[3]):
            rewrite = Rewrite(node)
            parts = [rewrite.reshape(v, (*shape[:2], nodes.shape(v)[2], shape[3])) for v in parts]
            assert result.dtype is not None
            if result.dtype.is_floating_point():
                rewrite.finish(*rewrite.routine(Append(), parts, [(shape, result.dtype)]))
