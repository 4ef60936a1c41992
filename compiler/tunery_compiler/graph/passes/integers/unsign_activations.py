"""Tensors of int8 become uint8, with 128 added to them and to their zero points.

So kernels read one type, and signed and unsigned files share their records. A tensor is converted
at run time only where it enters or leaves the graph as int8, or another operator reads it.
"""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.passes.integers.move_bytes import MOVES
from tunery_compiler.graph.quantisers import DEQUANTISE, QUANTISE
from tunery_compiler.graph.rewrite import Rewrite, new_constant

# For each operator, the places of the tensors that it reads, and of their zero points.
_READERS = {
    DEQUANTISE: [(0, 2)],
    "QLinearConv": [(0, 2)],
    "QLinearMatMul": [(0, 2), (3, 5)],
    "ConvInteger": [(0, 2)],
    "MatMulInteger": [(0, 2), (1, 3)],
}
_WRITERS = {QUANTISE: 2, "QLinearConv": 7, "QLinearMatMul": 7}  # The place of the zero point.


def unsign_activations(graph: ir.Graph) -> None:
    twins: dict[ir.Value, ir.Value] = {}

    def unsigned(rewrite: Rewrite, value: ir.Value) -> ir.Value:
        if value not in twins:
            twins[value] = _shifted(rewrite, value, 128, ir.DataType.UINT8)
        return twins[value]

    for node in list(graph) if quantisers.keeps_bytes(graph) else ():
        if node.domain or not all(map(nodes.has_elements, (*nodes.operands(node), *node.outputs))):
            continue
        rewrite = Rewrite(node)
        for data, zero in _READERS.get(node.op_type, ()):
            if (value := node.inputs[data]) and _is_signed(value) and value.const_value is None:
                node.resize_inputs(max(len(node.inputs), zero + 1))
                shape = nodes.shape(nodes.operands(node)[1]) if node.op_type == DEQUANTISE else ()
                zeros = node.inputs[zero] or rewrite.broadcast(new_constant(np.int8(0)), shape)
                node.replace_input_with(data, unsigned(rewrite, value))
                node.replace_input_with(zero, unsigned(rewrite, zeros))
        if places := _signed_inputs(node, twins):
            inputs = [
                unsigned(rewrite, value) if value and n in places else value
                for n, value in enumerate(node.inputs)
            ]
            # The signed results are made from their twins. Most of them end up with no reader.
            results = rewrite.like_old(inputs)
            for n, twin in enumerate(results):
                if _is_signed(node.outputs[n]):
                    results[n] = _shifted(rewrite, twin, -128, ir.DataType.INT8)
                    twins[results[n]] = twin
            rewrite.finish(*results)


def _shifted(rewrite: Rewrite, value: ir.Value, offset: int, dtype: ir.DataType) -> ir.Value:
    wide = rewrite.operator("Cast", value, to=ir.DataType.INT32)
    shifted = rewrite.operator("Add", wide, new_constant(np.int32(offset)))
    return rewrite.operator("Cast", shifted, to=dtype)


def _is_signed(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.INT8


def _signed_inputs(node: ir.Node, twins: dict[ir.Value, ir.Value]) -> list[int]:
    """The places of those that give the result its type, if that is int8 and they can change."""
    if not node.outputs or not _is_signed(node.outputs[0]):
        return []
    if node.op_type in _WRITERS:
        is_plain = node.op_type != QUANTISE or quantisers.quantiser(node)
        return [_WRITERS[node.op_type]] if is_plain else []
    if node.op_type not in (*MOVES, "Concat", "MaxPool") or node.inputs[0] not in twins:
        return []
    return list(range(len(node.inputs))) if node.op_type == "Concat" else [0]
