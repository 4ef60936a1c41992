"""Folds constant per-channel Mul and Add nodes behind a kernel into its weights and one bias.

This is where an expanded BatchNormalization disappears.
"""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def fold_scales(graph: ir.Graph) -> None:
    for node in graph:
        kernel = nodes.kernel_of(node)
        if kernel is None or kernel.weights is None or kernel.workload.is_quantised:
            continue
        channels = kernel.weights.shape[-1]
        scale, bias = np.ones(channels), np.zeros(channels)
        folded: list[ir.Node] = []
        value = node.outputs[0]
        while (follower := nodes.sole_consumer(value)) is not None:
            term = _channel_term(follower, value)
            if term is None:
                break
            if follower.op_type == "Mul":
                scale, bias = scale * term, bias * term
            else:
                bias = bias + term
            folded.append(follower)
            value = follower.outputs[0]
        operators = [follower.op_type for follower in folded]
        if operators in ([], ["Add"]):
            continue
        kernel.weights = kernel.weights * scale.astype(np.float32)
        nodes.absorb(node, folded)
        rewrite, result = Rewrite(folded[-1]), node.outputs[0]
        # Decided by the nodes, not by the bias's values: retrained weights keep their workloads.
        if "Add" in operators:
            result = rewrite.operator("Add", result, new_constant(bias.astype(np.float32)))
        rewrite.finish(result)


def _channel_term(node: ir.Node, value: ir.Value) -> Array | None:
    others = [operand for operand in nodes.operands(node) if operand is not value]
    if not nodes.is_operator(node, "Mul", "Add") or len(others) != 1:
        return None
    term = nodes.constant(others[0])
    if term is None or not nodes.varies_by_channel_only(term.shape, nodes.shape(value)):
        return None
    return term.ravel() if np.isfinite(term).all() else None
