"""The operators that ONNX Runtime's quantiser adds to ONNX's QLinear ones, spelled out.

Each becomes its float operator between DequantizeLinear and QuantizeLinear.
"""

from typing import Any

import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands

_OPERATORS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
_FLOAT_FORMS = {f"QLinear{name}": name for name in (*_OPERATORS, "Softmax")} | {"QGemm": "Gemm"}
_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


@expands(MICROSOFT, *_FLOAT_FORMS, also=(*_POOLING, "alpha", "axis", "transA", "transB"))
def between_quantisers(
    rewrite: Spelling,
    *inputs: ir.Value | None,
    channels_last: int = 0,
    opset: int = 13,
    **attributes: Any,
) -> ir.Value:
    if channels_last:
        raise rewrite.unsupported("channels last")
    operator = _FLOAT_FORMS[rewrite.node.op_type]
    # Each input comes with its scale and its zero point, and the result has those two.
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
    if operator == "Gemm" and (bias := [*inputs, None, None][6]):
        scale = rewrite.operator("Mul", *filter(None, given[1::3]))
        values.append(rewrite.operator("DequantizeLinear", bias, scale, axis=-1))
        attributes["beta"] = attributes.get("alpha", 1.0)
    result = rewrite.operator(operator, *values, opset=opset, **attributes)
    if any(output):
        result = rewrite.operator("QuantizeLinear", result, *filter(None, output))
    return result
