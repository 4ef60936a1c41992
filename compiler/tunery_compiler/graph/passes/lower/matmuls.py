"""MatMul becomes a dense kernel if its right side is a constant matrix, else a matmul kernel."""

import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Dense, MatMul, dims
from tunery_compiler.workloads.signature import Shape, fixed


def lower_matmuls(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "MatMul"):
        if nodes.suits_templates(node) and nodes.has_shape(nodes.operands(node)[1]):
            _lower(node)


def _lower(node: ir.Node) -> None:
    rewrite, (left, right), shape = (
        Rewrite(node),
        nodes.operands(node),
        nodes.shape(node.outputs[0]),
    )
    kernel, inputs = matmul_kernel(rewrite, left, right, nodes.constant(right), shape)
    # An epilogue's channel operands run along the last axis, which a vector product lacks.
    kernel_shape = (*shape, 1) if len(nodes.shape(right)) == 1 else shape
    rewrite.finish(rewrite.reshape(rewrite.kernel(kernel, inputs, kernel_shape), shape))


def matmul_kernel(
    rewrite: Rewrite, left: ir.Value, right: ir.Value, weights: Array | None, result_shape: Shape
) -> tuple[nodes.KernelOp, list[ir.Value]]:
    """With its inputs. `weights` are the values of the right side, if they are known."""
    own, is_vector = KernelSizes(), len(nodes.shape(right)) == 1
    *batch, depth, columns = (*nodes.shape(right), 1) if is_vector else nodes.shape(right)
    left = rewrite.reshape(left, (*nodes.shape(left)[:-1], depth))
    rows = dims.product(nodes.shape(left)[:-1])
    if dims.product(batch) != 1:  # With one right side for all, the left's batch is just more rows.
        matrix_axes, weights = nodes.shape(left)[-2:], None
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
        return nodes.KernelOp(work, sizes=own.values), [left, right]
    depth, columns = fixed([depth, columns])
    dense = Dense(rows=own.name("rows", rows), depth=depth, columns=columns)
    return nodes.KernelOp(dense, weights.reshape(depth, columns), own.values), [left]
