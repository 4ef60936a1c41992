"""Gemm becomes a MatMul with element-wise nodes after it, so that later passes know one form."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def expand_gemm(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Gemm"):
        # The newest opsets allow more than two axes, and transpose them by other rules.
        if nodes.suits_templates(node) and all(map(_is_matrix, nodes.operands(node)[:2])):
            _expand(node)


def _is_matrix(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 2


def _expand(node: ir.Node) -> None:
    rewrite = Rewrite(node)

    def oriented(value: ir.Value, flag: str) -> ir.Value:
        return rewrite.transpose(value, (1, 0)) if nodes.attribute(node, flag) else value

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = np.float32(nodes.attribute(node, name, 1))
        return value if factor == 1 else rewrite.operator("Mul", value, new_constant(factor))

    left, right, *bias = nodes.operands(node)
    product = rewrite.operator("MatMul", oriented(left, "transA"), oriented(right, "transB"))
    result = scaled(product, "alpha")
    if bias and nodes.attribute(node, "beta") != 0:
        result = rewrite.operator("Add", result, scaled(bias[0], "beta"))
    rewrite.finish(result)
