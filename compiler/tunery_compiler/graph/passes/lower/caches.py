"""A decoder's cache grows by a Concat, which becomes a copy of whole heads."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.kernels.routines.append import Append
from tunery_compiler.workloads import BlockDense, Dense, dims


def lower_caches(graph: ir.Graph) -> None:
    for node in list(nodes.find(graph, "Concat")):
        parts, (result,) = nodes.operands(node), node.outputs
        if len(parts) != 2 or not all(map(nodes.has_elements, (*parts, result))):
            continue
        assert result.dtype is not None
        shape = nodes.shape(result)
        is_cache = parts[0].is_graph_input() and result.is_graph_output() and len(shape) == 4
        grows = is_cache and nodes.attribute(node, "axis") in (2, -2) and dims.is_fixed(shape[3])
        if grows and result.dtype.is_floating_point():
            rewrite = Rewrite(node)
            parts = [rewrite.reshape(v, (*shape[:2], nodes.shape(v)[2], shape[3])) for v in parts]
            rewrite.finish(*rewrite.routine(Append(), parts, [(shape, result.dtype)]))


def mark_steps(graph: ir.Graph) -> None:
    """The layers of a graph with a cache get code for a single row, and are tuned for that too."""
    if not any(isinstance(nodes.routine_of(node), Append) for node in graph):
        return
    for kernel in filter(None, map(nodes.kernel_of, graph)):
        work = kernel.workload
        if isinstance(work, Dense | BlockDense) and work.symbols:
            kernel.workload = work.model_copy(update={"takes_steps": True})
