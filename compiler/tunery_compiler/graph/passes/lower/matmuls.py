"""MatMul becomes a dense kernel if its right side is a constant matrix, else a matmul kernel."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Dense, MatMul, dims
from tunery_compiler.workloads.signature import fixed


def lower_matmuls(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "MatMul"):
        if nodes.suits_templates(node) and nodes.has_shape(nodes.operands(node)[1]):
            _lower(node)


def _lower(node: ir.Node) -> None:
    rewrite, own, (left, right) = Rewrite(node), KernelSizes(), nodes.operands(node)
    result_shape, is_vector = nodes.shape(node.outputs[0]), len(nodes.shape(right)) == 1
    *batch, depth, columns = (*nodes.shape(right), 1) if is_vector else nodes.shape(right)
    left = rewrite.reshape(left, (*nodes.shape(left)[:-1], depth))
    rows, weights = dims.product(nodes.shape(left)[:-1]), None
    if dims.product(batch) == 1:  # One right side for all, so the left's batch is just more rows.
        weights = nodes.constant(right)
    else:
        matrix_axes = nodes.shape(left)[-2:]
        batch, rows = list(result_shape[: -len(matrix_axes)]), dims.product(matrix_axes[:-1])
        left = rewrite.broadcast(left, [*batch, rows, depth])
        right = rewrite.broadcast(right, [*batch, depth, columns])

    if weights is None:
        work = MatMul(
            batch=own.name("batch", dims.product(batch)),
            rows=own.name("rows", rows),
            depth=own.name("depth", depth),
            columns=own.name("columns", columns),
        )
        kernel, inputs = nodes.KernelOp(work, sizes=own.values), [left, right]
    else:
        depth, columns = fixed([depth, columns])
        dense = Dense(rows=own.name("rows", rows), depth=depth, columns=columns)
        kernel, inputs = nodes.KernelOp(dense, weights.reshape(depth, columns), own.values), [left]
    # An epilogue's channel operands run along the last axis, which a vector product lacks.
    kernel_shape = (*result_shape, 1) if is_vector else result_shape
    rewrite.finish(rewrite.reshape(rewrite.kernel(kernel, inputs, kernel_shape), result_shape))
