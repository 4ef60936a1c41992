"""A second opinion: ONNX Runtime with its optimiser off, and the model's arithmetic in float64.

ONNX's own evaluator would not do, since it is wrong on several operators. Here an operator that
ONNX Runtime has only in float32, as Conv, runs in that, and the model's own casts still round.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from tunery_compiler.frontend.loading import imported_opset
from tunery_compiler.graph import nodes
from tunery_compiler.verification import editing
from tunery_compiler.verification.editing import constant_before, insert_before
from tunery_compiler.verification.reference_model import load_typed

_NARROW, _WIDE = (ir.DataType.FLOAT16, ir.DataType.FLOAT), ir.DataType.DOUBLE
# ONNX Runtime has these in float64 for every opset.
WIDENED = (
    *("Abs", "Add", "Cos", "Div", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Relu"),
    *("Sigmoid", "Sin", "Sqrt", "Sub", "Sum", "Tanh", "Einsum", "Gemm", "MatMul", "CumSum"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd"),
    *("ReduceSum", "ReduceSumSquare", "LogSoftmax", "Softmax", "BatchNormalization"),
    *("LayerNormalization", "LpNormalization", "RMSNormalization", "DFT", "STFT"),
)
_ROUND_BY_DESIGN = ("BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear")
_NO_POOLING = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}
_DEFAULT_EPSILON = 1e-5


def in_float64(path: Path, inputs: Collection[str] = ()) -> bytes:
    """The model with the same inputs and outputs, and with wider values between them."""
    model = load_typed(path, inputs)
    widening = _Widening(imported_opset(model.graph))
    for node in list(model.graph.all_nodes()):
        if _computes_narrow_floats(node):
            widening.widen(node)
    return editing.serialised(model)


def _computes_narrow_floats(node: ir.Node) -> bool:
    values = [*nodes.operands(node), *(value for value in node.outputs if value.name)]
    return (
        node.domain == ""
        and node.op_type not in _ROUND_BY_DESIGN
        and not nodes.subgraphs(node)
        and all(isinstance(value.type, ir.TensorType) for value in values)
        and any(value.dtype in _NARROW for value in nodes.operands(node))
    )


class _Widening:
    """A node's results keep their types. Each gets a wider twin, which widened readers take."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._twins: dict[ir.Value, ir.Value] = {}

    def widen(self, node: ir.Node) -> None:
        operands = nodes.operands(node)
        rank = len(operands[0].shape or ())
        results: Sequence[ir.Value]
        if node.op_type in WIDENED and len(node.outputs) == 1:
            results = editing.copy_before(node, self._inputs(node, _WIDE)).outputs
        elif node.op_type == "GlobalAveragePool" and rank:
            results = [self._mean(node, self._as(node, operands[0], _WIDE), rank)]
        elif node.op_type == "InstanceNormalization" and rank:
            results = [self._instance_norm(node, rank)]
        elif node.op_type == "AveragePool":
            results = [_pooled_by_axes(node, self._as(node, operands[0], ir.DataType.FLOAT))]
        elif any(value.dtype == ir.DataType.FLOAT16 for value in operands):
            results = editing.copy_before(node, self._inputs(node, ir.DataType.FLOAT)).outputs
        else:
            return
        declared = []
        for old, new in zip(node.outputs, results, strict=True):
            if old.dtype is not None and old.dtype in editing.FLOATS:
                declared.append(insert_before(node, "Cast", new, to=int(old.dtype)))
                self._twins[declared[-1]] = new
            else:
                declared.append(new)
        editing.replace_results(node, declared)

    def _inputs(self, node: ir.Node, dtype: ir.DataType) -> list[ir.Value | None]:
        return [value and self._as(node, value, dtype) for value in node.inputs]

    def _as(self, node: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype not in _NARROW:
            return value
        return insert_before(node, "Cast", self._twins.get(value, value), to=int(dtype))

    def _mean(self, node: ir.Node, images: ir.Value, rank: int) -> ir.Value:
        axes = list(range(2, rank))
        if self._opset < 18:
            return insert_before(node, "ReduceMean", images, axes=axes)
        return insert_before(
            node, "ReduceMean", images, constant_before(node, axes, ir.DataType.INT64)
        )

    def _instance_norm(self, node: ir.Node, rank: int) -> ir.Value:
        images, gain, shift = (self._as(node, value, _WIDE) for value in nodes.operands(node))
        centred = insert_before(node, "Sub", images, self._mean(node, images, rank))
        variance = self._mean(node, insert_before(node, "Mul", centred, centred), rank)
        epsilon = constant_before(node, [nodes.attribute(node, "epsilon", _DEFAULT_EPSILON)], _WIDE)
        deviation = insert_before(node, "Sqrt", insert_before(node, "Add", variance, epsilon))
        result = insert_before(node, "Div", centred, deviation)
        by_channel = constant_before(node, [-1] + [1] * (rank - 2), ir.DataType.INT64)
        for op_type, values in (("Mul", gain), ("Add", shift)):
            operand = insert_before(node, "Reshape", values, by_channel)
            result = insert_before(node, op_type, result, operand)
        return result


def _pooled_by_axes(node: ir.Node, images: ir.Value) -> ir.Value:
    """It has no float64 form. One axis at a time, its sums are short enough for float32."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    count = len(settings["kernel_shape"])
    for axis in range(count):
        own = {
            name: [n if at % count == axis else neutral for at, n in enumerate(settings[name])]
            for name, neutral in _NO_POOLING.items()
            if name in settings
        }
        images = insert_before(node, "AveragePool", images, **settings | own)
    return images
