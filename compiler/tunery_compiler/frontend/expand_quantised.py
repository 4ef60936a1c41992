"""The operators that ONNX Runtime's quantiser adds to ONNX's QLinear ones, spelled out.

Each becomes its float operator between DequantizeLinear and QuantizeLinear.
"""

from typing import Any

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite

EXTENSIONS = "com.microsoft"
_OPERATORS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
_FLOAT_FORMS = {f"QLinear{name}": name for name in (*_OPERATORS, "Softmax")} | {"QGemm": "Gemm"}


def is_quantised_extension(node: ir.Node) -> bool:
    is_known = node.domain == EXTENSIONS and node.op_type in _FLOAT_FORMS
    return is_known and not nodes.attribute(node, "channels_last")


def expand_quantised(node: ir.Node) -> None:
    rewrite, operator = Rewrite(node), _FLOAT_FORMS[node.op_type]
    attributes: dict[str, Any] = {name: each.value for name, each in node.attributes.items()}
    attributes.pop("channels_last", None)
    opset = attributes.pop("opset", 13)
    # Each input comes with its scale and its zero point, and the result has those two.
    inputs = list(node.inputs)
    if operator == "Concat":
        output, given = inputs[:2], inputs[2:]
    else:
        cut = 6 if operator in ("Add", "Mul", "Gemm") else 3
        given, output = inputs[:cut], inputs[cut + (operator == "Gemm") :]
    axes = [1, 0 if attributes.get("transB") else 1]
    values = [
        rewrite.operator("DequantizeLinear", *filter(None, given[n : n + 3]), axis=axes[n > 0])
        for n in range(0, len(given), 3)
    ]
    if operator == "Gemm" and (bias := [*inputs, None][6]):
        scale = rewrite.operator("Mul", *filter(None, given[1::3]))
        values.append(rewrite.operator("DequantizeLinear", bias, scale, axis=-1))
        attributes["beta"] = attributes.get("alpha", 1.0)
    result = rewrite.operator(operator, *values, opset=opset, **attributes)
    if any(output):
        result = rewrite.operator("QuantizeLinear", result, *filter(None, output))
    rewrite.finish(result)
