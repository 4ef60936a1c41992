"""QuantizeLinear and DequantizeLinear of 16 and 4 bits, which ONNX Runtime had before ONNX did.

An activation of 4 bits is kept in a byte, whose values stay within the narrower range.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.quantisers import DEQUANTISE, QUANTISE
from tunery_compiler.graph.rewrite import new_constant

_OPSET = 21
_ATTRIBUTES = ("axis", "block_size", "output_dtype", "precision", "saturate")
# The byte that holds each, and its least and greatest values.
_NIBBLES: dict[int | None, tuple[str, int, int]] = {
    ir.DataType.INT4: ("int8", -8, 7),
    ir.DataType.UINT4: ("uint8", 0, 15),
}
_KEEP_VALUES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _zero_type(node: ir.Node) -> int | None:
    zero = [*node.inputs, None, None, None][2]
    return zero.dtype if zero else nodes.attribute(node, "output_dtype")


def _is_only_dequantised(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        reader.op_type == DEQUANTISE
        or (nodes.is_operator(reader, *_KEEP_VALUES) and _is_only_dequantised(reader.outputs[0]))
        for reader in value.consumers()
    )


def _gives_nibbles(node: ir.Node) -> bool:
    """Constants are folded as they are."""
    is_constant = all(value.const_value is not None for value in nodes.operands(node))
    return _zero_type(node) in _NIBBLES and not is_constant and _is_only_dequantised(*node.outputs)


def _reads_widened(node: ir.Node) -> bool:
    return _zero_type(node) in _NIBBLES and nodes.operands(node)[0].dtype not in _NIBBLES


@expands("", QUANTISE, also=_ATTRIBUTES, when=_gives_nibbles)
@expands(MICROSOFT, QUANTISE, also=["axis"])
def quantise(
    spelling: Spelling,
    data: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None = None,
    **attributes: Any,
) -> ir.Value:
    node, opset = spelling.node, _opset(spelling)
    if not _gives_nibbles(node):
        inputs = filter(None, (data, scale, zero))
        return spelling.operator(QUANTISE, *inputs, opset=opset, **attributes)
    dtype, *ends = _NIBBLES[_zero_type(node)]
    attributes.pop("output_dtype", None)
    zero = _widened(spelling, zero, dtype) if zero else _zeros(spelling, scale, dtype)
    step, offset = nodes.number(scale), nodes.number(zero)
    if step is not None and offset is not None and step > 0 and data.dtype == ir.DataType.FLOAT:
        # In this order, a kernel's epilogue takes both.
        bounds = (spelling.number((end - offset) * step, data) for end in ends)
        data = spelling.operator("Clip", data, *bounds)
        return spelling.operator(QUANTISE, data, scale, zero, opset=opset, **attributes)
    steps = spelling.operator(QUANTISE, data, scale, zero, opset=opset, **attributes)
    return spelling.operator("Clip", steps, *(spelling.number(end, steps) for end in ends))


@expands("", DEQUANTISE, also=_ATTRIBUTES, when=_reads_widened)
@expands(MICROSOFT, DEQUANTISE, also=["axis"])
def dequantise(
    spelling: Spelling,
    data: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None = None,
    **attributes: Any,
) -> ir.Value:
    if zero and _reads_widened(spelling.node):
        zero = _widened(spelling, zero, _NIBBLES[zero.dtype][0])
    inputs = filter(None, (data, scale, zero))
    return spelling.operator(DEQUANTISE, *inputs, opset=_opset(spelling), **attributes)


def _opset(spelling: Spelling) -> int:
    return max(nodes.opset_of(spelling.node), _OPSET)


def _widened(spelling: Spelling, zero: ir.Value, dtype: str) -> ir.Value:
    if (data := nodes.constant(zero)) is None:
        raise spelling.unsupported("a zero point of 4 bits that is no constant")
    return new_constant(data.astype(dtype))


def _zeros(spelling: Spelling, scale: ir.Value, dtype: str) -> ir.Value:
    return spelling.broadcast(new_constant(np.zeros((), dtype)), spelling.shape(scale))
