"""Follows open sizes through the short lists of integers in which exporters compute shapes.

Shape, Gather, Mul and Concat leave a list of Dims, as they would leave a constant at fixed sizes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_at_most
from tunery_compiler.graph.evaluation import evaluate_plainly
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim

_LONGEST = 64
# For the operators that only move elements: which of their inputs hold those.
_MOVED = dict.fromkeys(
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split(),  # noqa: SIM905
    range(1),
) | {"Concat": range(_LONGEST), "Where": range(1, 3), "ScatterND": range(0, 3, 2)}


def _is_less(one: Dim, other: Dim) -> bool | None:
    return dims.is_at_most(one + 1, other) or (False if dims.is_at_most(other, one) else None)


def _is_equal(one: Dim, other: Dim) -> bool | None:
    return one == other or (False if _is_less(one, other) or _is_less(other, one) else None)


# Each gives None where only a run can tell.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: dims.maximum(x, -x),
    "Add": operator.add,
    "Div": lambda x, y: dims.maximum(x, 0) // y - dims.maximum(-x, 0) // y,  # Towards zero.
    "Equal": _is_equal,
    "Greater": lambda x, y: _is_less(y, x),
    "GreaterOrEqual": lambda x, y: _is_less(y, x + 1),
    "Less": _is_less,
    "LessOrEqual": lambda x, y: _is_less(x, y + 1),
    "Max": dims.maximum,
    "Min": dims.minimum,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}


def fold_sizes(node: ir.Node) -> list[Array]:
    """Its results as arrays of Dims, if they follow from shapes and constants alone."""
    inputs = nodes.operands(node)
    if nodes.is_operator(node, "Shape", "Size") and nodes.has_shape(inputs[0]):
        part = slice(nodes.attribute(node, "start"), nodes.attribute(node, "end"))
        sizes = nodes.shape(inputs[0])[part]
        return [np.array(sizes if node.op_type == "Shape" else dims.product(sizes), object)]
    if not any(map(nodes.holds_open_sizes, inputs)) or not all(map(_is_short, node.outputs)):
        return []
    given = [nodes.integers(value) for value in inputs]
    arrays = [each for each in given if each is not None]
    if len(arrays) < len(given):
        return []
    if node.op_type in _MOVED:
        return _moved(node, arrays)
    if node.op_type == "Cast" and node.outputs[0].dtype in (ir.DataType.INT32, ir.DataType.INT64):
        return arrays
    if node.op_type == "ReduceProd" and math.prod(nodes.fixed_shape(node.outputs[0])) == 1:
        return [np.full(nodes.fixed_shape(node.outputs[0]), dims.product(arrays[0].flat), object)]
    return _computed(node, arrays) if node.op_type in _ARITHMETIC and len(arrays) <= 2 else []


def _is_short(value: ir.Value) -> bool:
    return nodes.is_fixed(value) and math.prod(nodes.fixed_shape(value)) <= _LONGEST


def _moved(node: ir.Node, arrays: list[Array]) -> list[Array]:
    """The node is run on the elements' numbers."""
    elements: list[Dim] = []
    inputs = list(map(nodes.constant, node.inputs))
    for position, data in enumerate(arrays):
        if position in _MOVED[node.op_type]:
            inputs[position] = len(elements) + np.arange(data.size).reshape(data.shape)
            elements += data.flat
    is_given = all(data is not None for v, data in zip(node.inputs, inputs, strict=True) if v)
    if not is_given or nodes.attribute(node, "reduction", "none") != "none":
        return []
    table = np.array(elements, object)
    return [np.array(table[numbers], object) for numbers in evaluate_plainly(node, inputs)]


def _computed(node: ir.Node, arrays: list[Array]) -> list[Array]:
    if node.op_type in ("Div", "Mod"):
        if nodes.attribute(node, "fmod") or any(dims.least(n) < 0 for n in arrays[1].flat):
            return []
        for divisor in arrays[1].flat:
            require_at_most(node, 1, divisor, "a divisor is 0")
    if node.op_type in ("Max", "Min") and len(arrays) == 1:
        return arrays
    result = np.array(np.frompyfunc(_ARITHMETIC[node.op_type], len(arrays), 1)(*arrays), object)
    return [] if None in result.ravel().tolist() else [result]
