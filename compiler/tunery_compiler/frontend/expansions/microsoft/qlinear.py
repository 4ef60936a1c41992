"""The operators that ONNX Runtime's quantiser adds to ONNX's QLinear ones, spelled out.

Most become their float operator between DequantizeLinear and QuantizeLinear. Images that have their
channels last get transposes, which cancel those of the kernels.
"""

from typing import Any

import onnx_ir as ir

from tunery_compiler.frontend.expansions.microsoft.layers import WINDOW
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import windows

_OPERATORS = (
    *("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean"),
    *("Sigmoid", "Softmax", "Where"),
)
_FLOAT_FORMS = {f"QLinear{name}": name for name in _OPERATORS} | {"QGemm": "Gemm"}
_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")
_OTHERS = ("alpha", "axes", "axis", "keepdims", "transA", "transB")


@expands(MICROSOFT, *_FLOAT_FORMS, also=(*_POOLING, *_OTHERS))
def between_quantisers(
    rewrite: Spelling,
    *inputs: ir.Value | None,
    channels_last: int = 0,
    opset: int = 13,
    **attributes: Any,
) -> ir.Value:
    operator, conditions = _FLOAT_FORMS[rewrite.node.op_type], inputs[:0]
    if operator == "Where":
        conditions, inputs = inputs[:1], inputs[1:]
    if operator == "Softmax":  # Whatever its opset.
        attributes.setdefault("axis", -1)
    if channels_last:
        inputs = (_channels_first(rewrite, inputs[0]), *inputs[1:])
    # Each input comes with its scale and its zero point, and the result has those two.
    if operator == "Concat":
        output, given = inputs[:2], inputs[2:]
    else:
        cut = 6 if operator in ("Add", "Mul", "Gemm", "Where") else 3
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
    result = rewrite.operator(operator, *conditions, *values, opset=opset, **attributes)
    if any(output):
        result = rewrite.operator("QuantizeLinear", result, *_with_zero(rewrite, output, given[0]))
    return _channels_last(rewrite, result) if channels_last else result


@expands(MICROSOFT, "QLinearConv", also=(*WINDOW, "group"))
def convolve(
    rewrite: Spelling,
    data: ir.Value,
    *others: ir.Value | None,
    channels_last: int = 0,
    **attributes: Any,
) -> ir.Value:
    """The weights keep ONNX's order."""
    data = _channels_first(rewrite, data) if channels_last else data
    result = rewrite.operator("QLinearConv", data, *others, **attributes)
    return _channels_last(rewrite, result) if channels_last else result


@expands(MICROSOFT, "NhwcMaxPool", also=(*WINDOW, "ceil_mode"))
def max_pool(rewrite: Spelling, data: ir.Value, **attributes: Any) -> ir.Value:
    pooled = rewrite.operator("MaxPool", _channels_first(rewrite, data), **attributes)
    return _channels_last(rewrite, pooled)


def _with_zero(
    rewrite: Spelling, settings: tuple[ir.Value | None, ...], like: ir.Value | None
) -> list[ir.Value]:
    """Without a zero point, the result has the input's type, and not QuantizeLinear's default."""
    given = list(filter(None, settings))
    return [*given, rewrite.number(0, like)] if like and len(given) == 1 else given


def _channels_first(rewrite: Spelling, image: ir.Value | None) -> ir.Value:
    rewrite.require(image and len(rewrite.shape(image)) > 2, "its input is no image")
    assert image is not None
    return rewrite.transpose(image, windows.to_channels_first(len(rewrite.shape(image))))


def _channels_last(rewrite: Spelling, image: ir.Value) -> ir.Value:
    return rewrite.transpose(image, windows.to_channels_last(len(rewrite.shape(image))))
