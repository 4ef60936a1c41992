"""Convolutions and matrix products of bytes become integer kernels, in whichever form they come.

A kernel gives exact sums. Scales, a float bias and requantisation stay nodes, for its epilogue.
"""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.passes.integers.product import Bytes, Product
from tunery_compiler.graph.quantisers import QUANTISE, dequantised
from tunery_compiler.graph.rewrite import Rewrite, new_constant

_ONE = np.float32(1)


def lower_products(graph: ir.Graph) -> None:
    for node in list(graph) if quantisers.keeps_bytes(graph) else ():
        lower = _LOWERINGS.get(node.op_type) if node.domain == "" and node.graph else None
        if lower and all(map(nodes.has_elements, (*nodes.operands(node), *node.outputs))):
            lower(node)


def _dequantised(node: ir.Node) -> None:
    """A float operator behind DequantizeLinear nodes."""
    data, other, *bias = nodes.operands(node)
    left, right = dequantised(data), quantisers.per_tensor(dequantised(other))
    if left is None or not (left.axis is None or (left.axis == 1 and _is_depthwise(node))):
        return
    if weights := quantisers.integers_of(other, axis=0 if node.op_type == "Conv" else -1):
        product = Product.of(node, Bytes(left.data, left.zero), weights[0])
        other_scale = new_constant(weights[1])
    elif right:
        product = Product.of(node, Bytes(left.data, left.zero), Bytes(right.data, right.zero))
        other_scale = right.scale
    else:
        return
    if product is None or not product.fits_int32:
        return
    last = node
    if not bias and weights and (addition := _added_constant(node, product.columns)):
        last, bias = addition[0], [addition[1]]
    rewrite = Rewrite(last)
    rewrite.cover([left.node, *([right.node] if right else []), node])
    scale = rewrite.operator("Mul", left.scale, other_scale)
    rewrite.finish(_scaled(rewrite, product, scale, *bias))


def _is_depthwise(node: ir.Node) -> bool:
    sides = nodes.operands(node)[0], node.outputs[0]
    groups = nodes.attribute(node, "group", 1)
    return node.op_type == "Conv" and all(nodes.shape(v)[1] == groups > 1 for v in sides)


def _added_constant(node: ir.Node, columns: int) -> tuple[ir.Node, ir.Value] | None:
    """The Add that an expanded Gemm has for its bias, and the bias."""
    (result,), addition = node.outputs, nodes.sole_consumer(node.outputs[0])
    if node.op_type != "MatMul" or not addition or not nodes.is_operator(addition, "Add"):
        return None
    for value in nodes.operands(addition):
        if value.const_value is not None and nodes.shape(value) == (columns,):
            return (addition, value) if addition.outputs[0].shape == result.shape else None
    return None


def _scaled(
    rewrite: Rewrite, product: Product, scale: ir.Value, bias: ir.Value | None = None
) -> ir.Value:
    """A bias that was quantised with the sums' scale is added to them, as ONNX Runtime adds it."""
    whole, known = None, nodes.constant(scale)
    steps = quantisers.scales_of(bias) if bias else None
    if bias and known is not None and steps is not None and np.allclose(steps, known, 1e-6, 0):
        with np.errstate(all="ignore"):
            values = np.asarray(nodes.constant(bias), np.float64)
            whole, rest = _split(product, np.rint(values / steps))
        bias = new_constant(np.where(rest != 0, values, 0).astype(np.float32))
    result = product.sums(rewrite, "float32", whole)
    result = rewrite.operator("Mul", result, product.by_column(rewrite, scale))
    if product.has_weights:  # Always, so that the workload is the same for any values.
        bias = bias or new_constant(np.zeros(product.columns, np.float32))
        result = rewrite.operator("Add", result, product.by_column(rewrite, bias))
    return result


def _split(product: Product, bias: Array) -> tuple[Array, Array]:
    """Into what the sums can take, and the rest."""
    fits = np.abs(bias) + product.largest_sums < 2**31
    return np.where(fits, bias, 0).astype(np.int32), np.where(fits, 0, bias)


def _linear(node: ir.Node) -> None:
    """QLinearConv and QLinearMatMul."""
    data, scale, zero, other, other_scale, other_zero, *rest = nodes.operands(node)
    (result_scale, result_zero, *bias), scales = rest, (scale, other_scale, rest[0])
    product = _of_integers(node, data, zero, other, other_zero)
    if product is None or not quantisers.are_per_tensor([scale, result_scale, result_zero]):
        return
    values = nodes.constant(bias[0]) if bias else np.zeros(1, np.int32)
    is_by_column = quantisers.are_per_tensor([other_scale]) or (
        product.has_weights and nodes.shape(other_scale) == (product.columns,)
    )
    if values is None or not is_by_column or any(v.dtype != ir.DataType.FLOAT for v in scales):
        return
    rewrite = Rewrite(node)
    scale, result_scale, result_zero = (
        rewrite.reshape(value, ()) for value in (scale, result_scale, result_zero)
    )
    factor = rewrite.operator("Div", rewrite.operator("Mul", scale, other_scale), result_scale)
    factor = product.by_column(rewrite, factor)
    result = rewrite.operator("Mul", product.sums(rewrite, "float32", values), factor)
    if product.has_weights:
        zeros = product.by_column(rewrite, new_constant(np.float32(0)))
        result = rewrite.operator("Add", result, zeros)
    rewrite.finish(rewrite.operator(QUANTISE, result, new_constant(_ONE), result_zero))


def _integer(node: ir.Node) -> None:
    """ConvInteger and MatMulInteger. Their sums stay int32, unless only floats are made of them."""
    data, other, zero, other_zero = [*node.inputs, None, None][:4]
    assert data is not None and other is not None
    if (product := _of_integers(node, data, zero, other, other_zero)) is None:
        return
    cast = nodes.sole_consumer(node.outputs[0])
    if cast and nodes.is_operator(cast, "Cast") and cast.outputs[0].dtype == ir.DataType.FLOAT:
        rewrite = Rewrite(cast)
        rewrite.cover([node])
        rewrite.finish(product.sums(rewrite, "float32"))
    else:
        rewrite = Rewrite(node)
        rewrite.finish(product.sums(rewrite, "int32"))


def _of_integers(
    node: ir.Node,
    data: ir.Value,
    zero: ir.Value | None,
    other: ir.Value,
    other_zero: ir.Value | None,
) -> Product | None:
    if not quantisers.are_per_tensor([zero]):
        return None
    left = Bytes(data, zero or new_constant(np.uint8(0)))
    weights, zeros = nodes.constant(other), nodes.constant(other_zero) if other_zero else np.int8(0)
    is_conv = "Conv" in node.op_type
    if weights is not None and zeros is not None and (is_conv or weights.ndim == 2):
        if zeros.ndim > 1 or zeros.size not in (1, weights.shape[0 if is_conv else 1]):
            return None
        zeros = zeros.reshape(-1, *[1] * (weights.ndim - 1 if is_conv else 0))
        return Product.of(node, left, weights.astype(np.int16) - zeros)
    if not quantisers.are_per_tensor([other_zero]):
        return None
    return Product.of(node, left, Bytes(other, other_zero or new_constant(np.uint8(0))))


_LOWERINGS = {
    "Conv": _dequantised,
    "MatMul": _dequantised,
    "QLinearConv": _linear,
    "QLinearMatMul": _linear,
    "ConvInteger": _integer,
    "MatMulInteger": _integer,
}
