"""Gives each QuantizeLinear and DequantizeLinear of bytes the one form that later passes know.

It has a zero point, and an `axis` only if it has a scale for each index of that.
"""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.quantisers import BYTE_TYPES, DEQUANTISE, QUANTISE
from tunery_compiler.graph.rewrite import Rewrite, new_constant

_QUANTISED = (
    *(QUANTISE, DEQUANTISE, "DynamicQuantizeLinear"),
    *("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"),
)


def normalise_quantisers(graph: ir.Graph) -> None:
    if next(nodes.find(graph, *_QUANTISED), None):
        quantisers.keep_bytes(graph)
    for node in list(nodes.find(graph, QUANTISE, DEQUANTISE)):
        (data, scale, *zero), (result,) = nodes.operands(node), node.outputs
        wide, narrow = (data, result) if node.op_type == QUANTISE else (result, data)
        is_typed = narrow.dtype in BYTE_TYPES and wide.dtype == scale.dtype == ir.DataType.FLOAT
        is_sized = nodes.has_elements(data) and all(map(nodes.is_fixed, (scale, *zero)))
        if not (is_typed and is_sized) or nodes.attribute(node, "block_size"):
            continue
        rewrite, rank = Rewrite(node), len(nodes.shape(data))
        zero = zero or [new_constant(np.zeros(nodes.fixed_shape(scale), nodes.dtype(narrow)))]
        if quantisers.are_per_tensor([scale, *zero]):
            settings = (rewrite.reshape(value, ()) for value in (scale, *zero))
            rewrite.finish(rewrite.operator(node.op_type, data, *settings))
        elif -rank <= (axis := nodes.attribute(node, "axis", 1)) < rank:
            rewrite.finish(rewrite.operator(node.op_type, data, scale, *zero, axis=axis % rank))
