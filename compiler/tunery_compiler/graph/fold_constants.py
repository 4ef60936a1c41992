"""Infers each node's types and shapes, and computes the nodes that need no run-time data.

The two go hand in hand: a folded Shape fixes a Reshape's result, which lets the next Shape fold.
"""

import math

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_common.limits import Limits
from tunery_compiler.graph import nodes
from tunery_compiler.graph.evaluation import evaluate
from tunery_compiler.graph.inference import infer

READ_ROUNDED = ("BitCast", "Cast", "IsInf")  # They see a float16 as the model has it.


def infer_and_fold(node: ir.Node, limits: Limits | None = None) -> None:
    """Type the node's outputs. If they are constant, give them their data and drop the node."""
    if nodes.schema_of(node) is None or nodes.subgraphs(node):
        return
    if nodes.is_operator(node, "Constant"):
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        nodes.remove(node)
        nodes.set_constant(node.outputs[0], tensor)
        return
    infer(node)
    if limits:
        _check_sizes(node, limits)
    if results := _evaluate(node):
        nodes.remove(node)
        for output, data in zip(node.outputs, results, strict=False):
            _give(output, data)


def _check_sizes(node: ir.Node, limits: Limits) -> None:
    for output in filter(nodes.has_shape, node.outputs):
        if isinstance(output.type, ir.TensorType) and output.type.dtype != ir.DataType.STRING:
            limits.check_tensor(output.name, nodes.shape(output), output.type.dtype.itemsize)


def _evaluate(node: ir.Node) -> list[Array]:
    """Results of 16 bits come in float32, in which a run computes them too."""
    inputs = nodes.operands(node)
    if nodes.is_operator(node, "Shape", "Size") and nodes.has_shape(inputs[0]):
        sizes = nodes.shape(inputs[0])[
            nodes.attribute(node, "start") : nodes.attribute(node, "end")
        ]
        return [np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)]
    if any(value.const_value is None for value in inputs) or not all(
        isinstance(output.type, ir.TensorType) for output in node.outputs
    ):
        return []
    if nodes.is_operator(node, "Cast") and inputs[0].dtype == node.outputs[0].dtype:
        return [np.asarray(nodes.unrounded(inputs[0]))]  # A run leaves such a cast out.
    read = nodes.constant if node.op_type in READ_ROUNDED else nodes.unrounded
    return evaluate(node, list(map(read, node.inputs)))


def _give(value: ir.Value, data: Array) -> None:
    assert value.dtype is not None
    if value.dtype in nodes.FLOATS_OF_16_BITS and data.dtype == np.float32:
        value.meta["unrounded"] = data
    with np.errstate(over="ignore"):
        nodes.set_constant(value, ir.tensor(np.asarray(data, value.dtype.numpy())))
