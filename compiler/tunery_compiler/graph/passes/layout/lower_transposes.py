"""A remaining Transpose that swaps the last axes with those before them becomes a kernel."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.passes.layout.sink_transposes import transposed
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Transpose, dims
from tunery_compiler.workloads.dtypes import DTypes

_SHORTEST_SIDE = 8  # A shorter one fills no vector.


def lower_transposes(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Transpose"):
        if not (nodes.suits_templates(node) or quantisers.suits_byte_templates(node)):
            continue
        found = transposed(node.outputs[0])
        assert found is not None
        data, order = found
        shape, result = nodes.shape(data), nodes.shape(node.outputs[0])
        start = next((axis for axis, origin in enumerate(order) if axis != origin), None)
        if start is None:
            continue
        cut = order[start]
        batch, columns, rows = map(dims.product, (shape[:start], shape[start:cut], shape[cut:]))
        is_swap = order[start:] == [*range(cut, len(order)), *range(start, cut)]
        if is_swap and min(map(dims.greatest, (rows, columns))) >= _SHORTEST_SIDE:
            rewrite, own = Rewrite(node), KernelSizes()
            work = Transpose(
                batch=own.name("batch", batch),
                rows=own.name("rows", rows),
                columns=own.name("columns", columns),
                dtypes=DTypes.of_copy(nodes.dtype(data)),
            )
            kernel = nodes.KernelOp(work, sizes=own.values)
            # An epilogue's channels are the last axis, which must be all of the columns.
            matrices = result if result[-1] == columns else (batch, rows, columns)
            rewrite.finish(rewrite.reshape(rewrite.kernel(kernel, [data], matrices), result))
