"""The matrix products of dynamically quantised files, which take bytes and give floats."""

import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import quantisers


@expands(MICROSOFT, "MatMulIntegerToFloat")
def integer_product(
    spelling: Spelling,
    left: ir.Value,
    right: ir.Value,
    left_scale: ir.Value,
    right_scale: ir.Value,
    left_zero: ir.Value | None = None,
    right_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    """In the nodes that the quantiser wrote, before the optimiser fused them."""
    sums = spelling.operator("MatMulInteger", left, right, left_zero, right_zero)
    scales = (_as_float32(spelling, each) for each in (left_scale, right_scale))
    result = spelling.operator(
        "Mul", _as_float32(spelling, sums), spelling.operator("Mul", *scales)
    )
    if left_scale.dtype != ir.DataType.FLOAT:
        result = spelling.operator("Cast", result, to=left_scale.dtype)
    return spelling.operator("Add", result, bias) if bias else result


@expands(MICROSOFT, "DynamicQuantizeMatMul")
def dynamic_product(
    spelling: Spelling,
    data: ir.Value,
    weights: ir.Value,
    weights_scale: ir.Value,
    weights_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    steps, scale, zero = spelling.results("DynamicQuantizeLinear", 3, data)
    return integer_product(spelling, steps, weights, scale, weights_scale, zero, weights_zero, bias)


def _as_float32(spelling: Spelling, value: ir.Value) -> ir.Value:
    if quantisers.are_per_tensor([value]) and value.dtype != ir.DataType.INT32:
        value = spelling.reshape(value, ())
    if value.dtype == ir.DataType.FLOAT:
        return value
    return spelling.operator("Cast", value, to=ir.DataType.FLOAT)
