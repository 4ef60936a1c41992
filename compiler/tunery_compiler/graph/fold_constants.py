"""Infers each node's types and shapes, and computes the nodes that need no run-time data.

The two go hand in hand: a folded Shape fixes a Reshape's result, which lets the next Shape fold.
"""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_common.limits import Limits
from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.evaluation import evaluate
from tunery_compiler.graph.fold_sizes import fold_sizes
from tunery_compiler.graph.inference import infer
from tunery_compiler.workloads import dims

READ_ROUNDED = ("BitCast", "Cast", "IsInf")  # They see a float16 as the model has it.
_KEEP_ORIGIN = (
    quantisers.DEQUANTISE,
    "Cast",
    "Identity",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def infer_and_fold(node: ir.Node, limits: Limits | None = None) -> list[ir.Value]:
    """Type the node's results, and return them. If they need no data, drop the node."""
    outputs = list(node.outputs)
    if nodes.schema_of(node) is None or nodes.subgraphs(node):
        return outputs
    if nodes.is_operator(node, "Constant"):
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        nodes.remove(node)
        nodes.set_constant(node.outputs[0], tensor)
        return outputs
    infer(node)
    if limits:
        _check_sizes(node, limits)
    if results := fold_sizes(node) or _evaluate(node):
        for place, (output, data) in enumerate(zip(node.outputs, results, strict=False)):
            if data.dtype != object or dims.is_fixed(*data.flat):
                _give(output, data)
            else:
                outputs[place] = _as_sizes(node, output, data)
        if nodes.is_operator(node, *_KEEP_ORIGIN) and outputs[0].dtype == ir.DataType.FLOAT:
            quantisers.pass_origin_on(node)
        nodes.remove(node)
    return outputs


def _check_sizes(node: ir.Node, limits: Limits) -> None:
    for output in filter(nodes.has_shape, node.outputs):
        if isinstance(output.type, ir.TensorType) and output.type.dtype != ir.DataType.STRING:
            shape = list(map(dims.typical, nodes.shape(output)))
            limits.check_tensor(output.name, shape, output.type.dtype.itemsize)


def _evaluate(node: ir.Node) -> list[Array]:
    """Results of 16 bits come in float32, in which a run computes them too."""
    inputs = nodes.operands(node)
    if any(value.const_value is None for value in inputs) or not all(
        isinstance(output.type, ir.TensorType) for output in node.outputs
    ):
        return []
    if nodes.is_operator(node, "Cast") and inputs[0].dtype == node.outputs[0].dtype:
        return [np.asarray(nodes.unrounded(inputs[0]))]  # A run leaves such a cast out.
    read = nodes.constant if node.op_type in READ_ROUNDED else nodes.unrounded
    return evaluate(node, list(map(read, node.inputs)))


def _as_sizes(node: ir.Node, old: ir.Value, sizes: Array) -> ir.Value:
    """The new node reads no tensor, so it stands in the way of no fusion."""
    assert node.graph is not None
    new = ir.Value(name=nodes.new_name(), type=old.type)
    node.graph.insert_before(node, source := nodes.sizes_node(new, sizes))
    nodes.absorb(source, [node])
    nodes.redirect(old, new)
    return new


def _give(value: ir.Value, data: Array) -> None:
    assert value.dtype is not None
    if value.dtype in nodes.FLOATS_OF_16_BITS and data.dtype == np.float32:
        value.meta["unrounded"] = data
    with np.errstate(over="ignore"):
        nodes.set_constant(value, ir.tensor(np.asarray(data, value.dtype.numpy())))
