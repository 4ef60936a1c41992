"""The types and shapes of a node's results: ONNX's inference, corrected where runtimes differ."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.numpy_helper import from_array, to_array

from tunery.errors import last_line
from tunery_compiler.graph import nodes
from tunery_compiler.graph.shape_rules import RULES
from tunery_compiler.graph.transposed_shapes import correct_transposed_shape
from tunery_compiler.graph.window_rules import POOLS

IS_EMPTY = "is_empty"  # Marks a sequence that has no elements in any run.
_WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow")
_LARGEST_SHAPE_DATA = 256  # Bigger constants are weights, which decide no shape.


def infer(node: ir.Node) -> None:
    inputs, opset = nodes.operands(node), nodes.opset_of(node)
    if any(value.type is None for value in inputs):
        return
    if nodes.is_operator(node, *POOLS):
        # In ceil mode, older schemas count a last window of padding alone. No runtime does.
        opset = max(opset, 22)
    if nodes.is_operator(node, "Reshape"):  # Older schemas give no rank unless the sizes are known.
        opset = max(opset, 14)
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
    if nodes.is_operator(node, *_WINDOWS):  # Its inference refuses the sizes that leave it empty.
        data = {name: size for name, size in data.items() if np.all(to_array(size) > 0)}
    if nodes.is_operator(node, "STFT") and len(nodes.pattern(inputs[0]) or ()) == 2:
        types[str(inputs[0].name)].tensor_type.shape.dim.add(dim_value=1)  # A real signal.
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise nodes.invalid(node, nodes.describe_inputs(node), last_line(error)) from error
    for output in node.outputs:
        if output.name in inferred:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[output.name])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[output.name])
    if nodes.is_operator(node, "Resize", "Upsample"):
        _scale_in_float32(node)
    if nodes.is_operator(node, "ConvTranspose"):
        correct_transposed_shape(node)
    if not all(map(nodes.is_fixed, (*inputs, *node.outputs))):
        _infer_open_sizes(node)
    if nodes.is_operator(node, "SplitToSequence"):
        _infer_parts(node)
    elif nodes.is_operator(node, "SequenceEmpty"):
        node.outputs[0].meta[IS_EMPTY] = True
    elif inputs and inputs[0].meta.get(IS_EMPTY):
        _infer_from_nothing(node)


def element_pattern(value: ir.Value) -> list[int | None] | None:
    """As much as is fixed of a tensor's shape, or of that of a sequence's elements."""
    return None if value.shape is None else [n if isinstance(n, int) else None for n in value.shape]


def _infer_parts(node: ir.Node) -> None:
    """Exporters cut an axis of open size by a list that they fill with one number."""
    (_, *given), result = nodes.operands(node), node.outputs[0]
    if not given or result.shape is None or len(nodes.pattern(given[0]) or ()) != 1:
        return
    sizes = nodes.constant(given[0])
    if filler := nodes.producer(given[0], "ConstantOfShape"):
        sizes = np.asarray(nodes.attribute(filler, "value", 0))
    elif filler := nodes.producer(given[0], "Expand", "Tile"):
        sizes = nodes.constant(filler.inputs[0])
    if sizes is not None and len(distinct := np.unique(sizes)) == 1:
        shape = nodes.known_sizes(result)
        shape[nodes.attribute(node, "axis", 0)] = int(distinct[0])
        nodes.set_shape(result, shape)


def _infer_from_nothing(node: ir.Node) -> None:
    """ONNX takes an empty sequence for one whose elements may have any shape."""
    node.outputs[0].meta[IS_EMPTY] = nodes.is_operator(node, "Identity")
    if nodes.is_operator(node, "SequenceInsert"):
        node.outputs[0].shape = nodes.operands(node)[1].shape
    elif nodes.is_operator(node, "SequenceAt", "SequenceErase", "ConcatFromSequence"):
        raise nodes.invalid(node, "its sequence", "it is empty")


def _infer_open_sizes(node: ir.Node) -> None:
    inputs = nodes.operands(node)
    # ONNX has passed some on by their spellings.
    sizes = {str(n): n for v in inputs if v.shape is not None for n in nodes.known_sizes(v)}
    for output in node.outputs:
        if output.shape is not None:
            nodes.set_shape(
                output, [n if isinstance(n, int) else sizes.get(str(n)) for n in output.shape]
            )
    if (rule := RULES.get(node.op_type)) and all(map(nodes.has_shape, inputs)):
        for output, shape in zip(node.outputs, rule(node, nodes.shape(inputs[0])), strict=False):
            nodes.set_shape(output, shape)


def _scale_in_float32(node: ir.Node) -> None:
    """Runtimes scale 10 by 1.3 to 13. ONNX widens the scale first, and gets 12."""
    sizes, result = nodes.pattern(nodes.operands(node)[0]), nodes.pattern(node.outputs[0])
    if sizes is None or result is None or (scales := nodes.scales_of(node)) is None:
        return
    for axis, scale in zip(nodes.attribute(node, "axes", range(len(sizes))), scales, strict=False):
        result[axis] = (size := sizes[axis]) and int(np.float32(size) * np.float32(scale))
    node.outputs[0].shape = ir.Shape(result)
