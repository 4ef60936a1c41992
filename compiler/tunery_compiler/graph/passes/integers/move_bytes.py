"""Nodes that only move or pick values work on the bytes, between a quantiser and its opposite.

A DequantizeLinear moves down past them. If it then meets a QuantizeLinear that undoes it, both go.
Any other QuantizeLinear moves up, towards the kernel whose epilogue can take it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.quantisers import (
    DEQUANTISE,
    QUANTISE,
    Quantiser,
    dequantised,
    per_tensor,
)
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims

_REORDERING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace")
MOVES = (*_REORDERING, "SpaceToDepth", "Slice", "Split", "Gather", "Expand", "Tile")
_READ_BYTES = (QUANTISE, "Conv", "MatMul", "AveragePool", "GlobalAveragePool", "ReduceMean")
_FIRST_OPSETS = {"MaxPool": 12, "Pad": 11}  # That have them for bytes.


def move_bytes(graph: ir.Graph) -> None:
    if not quantisers.keeps_bytes(graph):
        return
    wanted = _before_readers_of_bytes(graph)
    for node in list(graph):
        if found := quantisers.quantiser(node, QUANTISE):
            _quantise_early(found)
        elif node in wanted and nodes.is_operator(node, "Concat"):
            _concatenate(node)
        elif node in wanted and (source := per_tensor(dequantised(nodes.operands(node)[0]))):
            _dequantise_late(node, source)


def _before_readers_of_bytes(graph: ir.Graph) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if nodes.is_operator(node, *MOVES, "Concat", "MaxPool", "Pad"):
            users = (user for output in node.outputs for user in output.consumers())
            is_sized = all(map(nodes.has_elements, (*nodes.operands(node)[:1], *node.outputs)))
            if is_sized and any(u in found or nodes.is_operator(u, *_READ_BYTES) for u in users):
                found.add(node)
    return found


def _dequantise_late(node: ir.Node, source: Quantiser) -> None:
    rewrite, settings = Rewrite(node), list(node.inputs[1:])
    opset = max(nodes.opset_of(node), _FIRST_OPSETS.get(node.op_type, 0))
    if node.op_type == "MaxPool" and not (source.numbers and _has_no_empty_window(node)):
        return
    if node.op_type == "Pad":
        filler = [*settings, None, None][1]
        if opset > nodes.opset_of(node) or (filler and nodes.number(filler) != 0):
            return
        settings[1:2] = [source.zero]
    rewrite.cover([source.node])
    moved = rewrite.like_old([source.data, *settings], opset=opset)
    rewrite.finish(*(rewrite.operator(DEQUANTISE, v, source.scale, source.zero) for v in moved))


def _has_no_empty_window(pool: ir.Node) -> bool:
    """Floats would give minus infinity there."""
    window, pads = nodes.attribute(pool, "kernel_shape"), nodes.attribute(pool, "pads", [0])
    is_dense = max(nodes.attribute(pool, "dilations", [1])) == 1
    return len(pool.outputs) == 1 and is_dense and max(pads) < min(window)


def _concatenate(node: ir.Node) -> None:
    """Each part keeps its scale. Whether those happen to be equal must not change a workload."""
    found = [per_tensor(dequantised(value)) for value in nodes.operands(node)]
    parts = [part for part in found if part and part.numbers]
    if len(parts) < len(found) or len({part.data.dtype for part in parts}) > 1:
        return
    axis = nodes.attribute(node, "axis") % len(nodes.shape(node.outputs[0]))
    widths = [nodes.shape(part.data)[axis] for part in parts]
    is_requantised = all(nodes.is_operator(u, QUANTISE) for u in node.outputs[0].consumers())
    is_alike = all(part.is_like(parts[0]) for part in parts)
    if not (is_alike or dims.is_fixed(*widths)):
        return
    rewrite = Rewrite(node)
    rewrite.cover([part.node for part in parts])
    (joined,) = rewrite.like_old([part.data for part in parts])
    if is_alike and not (is_requantised and dims.is_fixed(*widths)):
        rewrite.finish(rewrite.operator(DEQUANTISE, joined, parts[0].scale, parts[0].zero))
    else:
        scale, zero = _by_index(parts, list(map(dims.typical, widths)))
        rewrite.finish(rewrite.operator(DEQUANTISE, joined, scale, zero, axis=axis))


def _by_index(parts: Sequence[Quantiser], widths: Sequence[int]) -> list[ir.Value]:
    numbers = zip(*(part.numbers or () for part in parts), strict=True)
    return [new_constant(np.repeat(values, widths)) for values in numbers]


def _quantise_early(own: Quantiser) -> None:
    node, passed = own.node, list[ir.Node]()
    if (source := per_tensor(dequantised(own.data))) and source.is_like(own):
        Rewrite(node).finish(source.data)
        return
    value = own.data
    while own.axis is None and (move := nodes.producer(value, *_REORDERING)):
        is_sized = nodes.has_elements(nodes.operands(move)[0])
        if not is_sized or nodes.sole_consumer(value) is not [node, *passed][-1]:
            break
        passed.append(move)
        value = nodes.operands(move)[0]
    if passed:
        rewrite = Rewrite(node)
        value = rewrite.operator(QUANTISE, value, own.scale, own.zero)
        for move in reversed(passed):
            settings = {name: each.value for name, each in move.attributes.items()}
            opset, shape = nodes.opset_of(move), nodes.shape(move.outputs[0])
            rewrite.cover([move])
            value = rewrite.operator(move.op_type, value, *move.inputs[1:], opset=opset, **settings)
            nodes.set_shape(value, shape)
        rewrite.finish(value)
