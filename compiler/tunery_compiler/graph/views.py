"""Sees through nodes that only move data, so that a kernel can use it where it lies.

Each node is run on the positions of its input's elements. If the positions that come out step
evenly along every axis, the whole chain is an offset and some strides.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.evaluation import evaluate_plainly
from tunery_compiler.workloads import View
from tunery_compiler.workloads.signature import Shape

_REORDERING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_SELECTING = ("Slice", "Split", "Gather", "Expand")


@dataclass
class Viewed:
    """`view` of `value`, times `factor`, is what `passed` would have computed."""

    value: ir.Value
    view: View
    passed: list[ir.Node]
    factor: float = 1.0


def source_view(value: ir.Value, shape: Shape, scales: bool = False) -> Viewed:
    """The earliest tensor that holds `value`, broadcast to `shape`, with each row in one piece.

    With `scales`, it looks past multiplications by a number too.
    """
    positions = np.broadcast_to(_positions(value), shape)
    best = Viewed(value, strided(positions, _size(value)), [])
    passed, factor = list[ir.Node](), 1.0
    while (node := nodes.producer(value)) is not None:
        if scales and (scaling := nodes.scaling(node)):
            value, factor = scaling[0], factor * scaling[1]
        elif (moved := _moved(node, value, (*_REORDERING, *_SELECTING))) is not None:
            value, positions = nodes.operands(node)[0], moved.ravel()[positions]
        else:
            break
        passed.append(node)
        if view := _row_view(positions, _size(value)):
            best = Viewed(value, view, [*passed], factor)
    return best


def destination_view(value: ir.Value) -> Viewed:
    """The latest tensor that `value` is reordered into, with each row in one piece."""
    shape, origins = nodes.shape(value), _positions(value)
    best = Viewed(value, strided(origins, origins.size), [])
    passed: list[ir.Node] = []
    while (node := nodes.sole_consumer(value)) is not None:
        if (moved := _moved(node, node.outputs[0], _REORDERING)) is None:
            break
        value, origins = node.outputs[0], origins.ravel()[moved]
        passed.append(node)
        positions = np.empty(origins.size, origins.dtype)
        positions[origins.ravel()] = np.arange(origins.size)
        if view := _row_view(positions.reshape(shape), origins.size):
            best = Viewed(value, view, [*passed])
    return best


def strided(positions: Array, size: int) -> View:
    """The view that agrees with `positions` at the first step along each axis."""
    corner = positions[tuple(slice(2) for _ in positions.shape)]
    first = int(corner.flat[0])
    strides = [int(corner.take(-1, axis).flat[0]) - first for axis in range(corner.ndim)]
    return View(size=size, offset=first, strides=tuple(strides))


def _row_view(positions: Array, size: int) -> View | None:
    view = strided(positions, size)
    is_in_rows = view.strides[-1] == 1 or positions.shape[-1] == 1
    return (
        view if is_in_rows and np.array_equal(view.positions(positions.shape), positions) else None
    )


def _moved(node: ir.Node, output: ir.Value, op_types: tuple[str, ...]) -> Array | None:
    """For each element of `output`, its position in the node's first input."""
    data, *settings = nodes.operands(node)
    if not nodes.is_operator(node, *op_types) or not nodes.has_elements(data):
        return None
    if any(setting.const_value is None for setting in settings):
        return None
    results = evaluate_plainly(node, [_positions(data), *map(nodes.constant, node.inputs[1:])])
    return results[node.outputs.index(output)] if results else None


def _positions(value: ir.Value) -> Array:
    return np.arange(_size(value)).reshape(nodes.shape(value))


def _size(value: ir.Value) -> int:
    return math.prod(nodes.shape(value))
