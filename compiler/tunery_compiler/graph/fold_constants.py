"""Infers each node's types and shapes, and computes the nodes that need no run-time data.

The two go hand in hand: a folded Shape fixes a Reshape's result, which lets the next Shape fold.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.numpy_helper import from_array, to_array
from onnx.reference import ReferenceEvaluator

from tunery.arrays import Array
from tunery.errors import last_line
from tunery.limits import Limits
from tunery_compiler.graph import nodes

RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_LARGEST_SHAPE_DATA = 256  # Bigger constants are weights, which decide no shape.


def settle(node: ir.Node, limits: Limits | None = None) -> None:
    """Type the node's outputs. If they are constant, give them their data and drop the node."""
    if nodes.schema_of(node) is None or nodes.subgraphs(node):
        return
    opset = nodes.opset_of(node)
    if nodes.is_operator(node, "Constant"):
        tensors = [ir.convenience.get_const_tensor(node.outputs[0])]
    else:
        _infer(node, opset)
        if limits:
            _check_sizes(node, limits)
        tensors = [ir.tensor(array) for array in _evaluate(node, opset)]
    if not tensors:
        return
    nodes.remove(node)
    for output, tensor in zip(node.outputs, tensors, strict=False):
        assert tensor is not None
        nodes.set_constant(output, tensor)


def _check_sizes(node: ir.Node, limits: Limits) -> None:
    for output in filter(nodes.has_shape, node.outputs):
        if isinstance(output.type, ir.TensorType) and output.type.dtype != ir.DataType.STRING:
            limits.check_tensor(output.name, nodes.shape(output), output.type.dtype.itemsize)


def _infer(node: ir.Node, opset: int) -> None:
    inputs = nodes.operands(node)
    if any(value.type is None for value in inputs):
        return
    if nodes.is_operator(node, "MaxPool", "AveragePool", "LpPool"):
        # In ceil mode, older schemas count a last window of padding alone. No runtime does.
        opset = max(opset, 22)
    types = {str(value.name): ir.serde.serialize_value(value).type for value in inputs}
    data = {
        str(value.name): ir.serde.serialize_tensor(value.const_value)
        for value in inputs
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_DATA
    }
    if nodes.is_operator(node, "Pad"):  # Its inference reads only the wider of its axes' types.
        for name in (str(axes.name) for axes in node.inputs[3:] if axes and axes.name in data):
            data[name] = from_array(to_array(data[name]).astype(np.int64))
    if nodes.is_operator(node, "Range"):  # Runtimes take a list of one number too.
        for kind in types.values():
            del kind.tensor_type.shape.dim[:]
        for tensor in data.values():
            del tensor.dims[:]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        given = ", ".join(f"{value.dtype}{value.shape}".lower() for value in inputs)
        raise nodes.invalid(node, given, last_line(error)) from error
    for output in node.outputs:
        if output.name in inferred:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[output.name])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[output.name])
    if nodes.is_operator(node, "Resize", "Upsample"):
        _scale_in_float32(node)


def _scale_in_float32(node: ir.Node) -> None:
    """Runtimes scale 10 by 1.3 to 13. ONNX widens the scale first, and gets 12."""
    sizes, result = nodes.pattern(nodes.operands(node)[0]), nodes.pattern(node.outputs[0])
    given = node.inputs[2 if nodes.opset_of(node) >= 11 else 1 :]
    scales = nodes.constant(given[0]) if given else nodes.attribute(node, "scales")
    if sizes is None or result is None or scales is None:
        return
    for axis, scale in zip(nodes.attribute(node, "axes", range(len(sizes))), scales, strict=False):
        result[axis] = (size := sizes[axis]) and int(np.float32(size) * np.float32(scale))
    node.outputs[0].shape = ir.Shape(result)


def _evaluate(node: ir.Node, opset: int) -> list[Array]:
    inputs = nodes.operands(node)
    if nodes.is_operator(node, "Shape", "Size") and nodes.has_shape(inputs[0]):
        sizes = nodes.shape(inputs[0])[
            nodes.attribute(node, "start") : nodes.attribute(node, "end")
        ]
        return [np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)]
    if (
        any(value.const_value is None for value in inputs)
        or nodes.is_operator(node, "Dropout", *RANDOM_OPERATORS)
        # The evaluator gives them the meaning that they have since opset 13.
        or (nodes.is_operator(node, "Hardmax", "LogSoftmax", "Softmax") and opset < 13)
        or not all(isinstance(output.type, ir.TensorType) for output in node.outputs)
    ):
        return []
    pairs = list(zip(_run(node, opset, {}), node.outputs, strict=False))
    if any(nodes.has_shape(v) and nodes.shape(v) != result.shape for result, v in pairs):
        return []
    return [np.asarray(result, v.dtype.numpy()) for result, v in pairs if v.dtype is not None]


def evaluate_on(node: ir.Node, data: Array) -> list[Array]:
    """The outputs if `data` were the first input, and the others are constant. Else empty."""
    return _run(node, nodes.opset_of(node), {str(nodes.operands(node)[0].name): data})


def _run(node: ir.Node, opset: int, given: dict[str, Array]) -> list[Array]:
    if nodes.is_operator(node, "QuantizeLinear", "DequantizeLinear"):
        opset = max(opset, 21)  # The evaluator lacks the older ones, which this includes.
    # Given a bare node, the evaluator would ignore the opset.
    alone = onnx.GraphProto(node=[ir.serde.serialize_node(node)])
    arrays = {str(value.name): nodes.constant(value) for value in nodes.operands(node)} | given
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(alone, opsets={"": opset})
            return [np.asarray(a) for a in evaluator.run(list(alone.node[0].output), arrays)]
    except Exception:  # The evaluator has gaps. The node then stays, to be computed at run time.
        return []
