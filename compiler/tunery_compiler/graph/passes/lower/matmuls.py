"""MatMul becomes a dense kernel if its right side is a constant matrix, else a matmul kernel."""

import math

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import Dense, MatMul


def lower_matmuls(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "MatMul"):
        if nodes.suits_templates(node) and nodes.has_shape(nodes.operands(node)[1]):
            _lower(node)


def _lower(node: ir.Node) -> None:
    rewrite = Rewrite(node)
    left, right = nodes.operands(node)
    result_shape = nodes.shape(node.outputs[0])
    is_vector = len(nodes.shape(right)) == 1
    *batch, depth, columns = (*nodes.shape(right), 1) if is_vector else nodes.shape(right)
    weights = nodes.constant(right)

    if math.prod(batch) == 1:  # One right side for all, so the left's batch is just more rows.
        rows = math.prod(result_shape) // columns
        if weights is None:
            kernel = nodes.KernelOp(MatMul(batch=1, rows=rows, depth=depth, columns=columns))
        else:
            dense = Dense(rows=rows, depth=depth, columns=columns)
            kernel = nodes.KernelOp(dense, weights.reshape(depth, columns))
    else:
        *left_batch, rows, _ = (1, *nodes.shape(left))
        batch = list(np.broadcast_shapes(tuple(left_batch), tuple(batch)))
        left = _broadcast(rewrite, left, [*batch, rows, depth])
        right = _broadcast(rewrite, right, [*batch, depth, columns])
        work = MatMul(batch=math.prod(batch), rows=rows, depth=depth, columns=columns)
        kernel = nodes.KernelOp(work)

    inputs = [left, right] if kernel.weights is None else [left]
    # An epilogue's channel operands run along the last axis, which a vector product lacks.
    kernel_shape = (*result_shape, 1) if is_vector else result_shape
    rewrite.finish(rewrite.reshape(rewrite.kernel(kernel, inputs, kernel_shape), result_shape))


def _broadcast(rewrite: Rewrite, value: ir.Value, shape: list[int]) -> ir.Value:
    if math.prod(nodes.shape(value)) == math.prod(shape):
        return value
    return rewrite.operator("Expand", value, new_constant(np.array(shape, np.int64)))
