"""Computes only the rows that are read, such as a classifier's one token in its last layer.

A Gather or a Slice of a few rows moves up the graph, through the nodes that treat each row alone.
It stops at a value that another reader needs whole, as attention needs its keys.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.signature import Shape

_ELEMENT_WISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Clip", "Where", "Cast", "IsNaN"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Mish", "Softplus", "HardSigmoid", "HardSwish"),
    *("Sigmoid", "Tanh", "Erf", "Exp", "Sqrt", "Neg", "Abs", "Reciprocal", "Round"),
)
_FROM_AN_AXIS_ON = {"Softmax": 13, "LayerNormalization": 17, "RMSNormalization": 23}  # And opset.
_PRODUCTS = ("MatMul", "MatMulInteger")

_Axes = list[int | None]  # For each input of a node, the one along which it has the rows.


class _Rows(NamedTuple):
    axis: int
    indices: tuple[int, ...] | range


def skip_unread_rows(graph: ir.Graph) -> None:
    asked: dict[tuple[ir.Node, int], _Rows] = {}  # Of each input that is not needed whole.
    narrowed: dict[ir.Node, tuple[_Rows, _Axes]] = {}
    selections: dict[ir.Node, _Rows] = {}
    for node in reversed(graph):
        if node.domain != "" or not all(map(nodes.has_elements, nodes.operands(node))):
            continue
        if rows := _selection(node):
            asked[node, 0] = selections[node] = rows
        elif (rows := _wanted(node, asked)) and (axes := _input_axes(node, rows.axis)):
            narrowed[node] = rows, axes
            for position, axis in enumerate(axes):
                if axis is not None:
                    asked[node, position] = rows._replace(axis=axis)
    few: dict[ir.Value, ir.Value] = {}
    for node in _worth_it(graph, narrowed, selections):
        if node in selections:
            rewrite, (result,) = Rewrite(node), node.outputs
            rewrite.finish(rewrite.reshape(few[nodes.operands(node)[0]], nodes.shape(result)))
        else:
            few[node.outputs[0]] = _on_few_rows(node, *narrowed[node], few)


def _selection(node: ir.Node) -> _Rows | None:
    """The rows that a node picks, if they are known and at most half of all."""
    if node.op_type not in ("Gather", "Slice") or not nodes.has_elements(node.outputs[0]):
        return None
    shape = nodes.shape(nodes.operands(node)[0])
    rows = _gathered(node, shape) if node.op_type == "Gather" else _sliced(node, shape)
    return rows if rows and 2 * len(rows.indices) <= dims.typical(shape[rows.axis]) else None


def _gathered(node: ir.Node, shape: Shape) -> _Rows | None:
    axis, indices = nodes.attribute(node, "axis", 0) % len(shape), nodes.constant(node.inputs[1])
    if indices is None:
        return None
    size, listed = shape[axis], indices.ravel().tolist()
    if not isinstance(size, int):
        return _Rows(axis, tuple(listed))
    is_inside = all(-size <= index < size for index in listed)
    return _Rows(axis, tuple(index % size for index in listed)) if is_inside else None


def _sliced(node: ir.Node, shape: Shape) -> _Rows | None:
    starts, ends = nodes.fixed_setting(node, 1, "starts"), nodes.fixed_setting(node, 2, "ends")
    axes, steps = nodes.fixed_setting(node, 3, "axes", [0]), nodes.fixed_setting(node, 4, "", [1])
    if not (starts and ends and axes and steps) or len(starts) > 1 or steps[0] < 1:
        return None
    axis, part = axes[0] % len(shape), slice(starts[0], ends[0], steps[0])
    if isinstance(size := shape[axis], int):
        return _Rows(axis, range(size)[part])
    is_an_end = (starts, ends) == ([0], [1]) or (starts == [-1] and ends[0] >= dims.greatest(size))
    return _Rows(axis, (starts[0],)) if is_an_end and dims.least(size) >= 1 else None


def _wanted(node: ir.Node, asked: dict[tuple[ir.Node, int], _Rows]) -> _Rows | None:
    """The rows of its result, if all readers want the same."""
    result, *others = node.outputs
    if result.is_graph_output() or any(map(nodes.is_used, others)) or not nodes.has_shape(result):
        return None
    wishes = {asked.get((use.node, use.idx)) for use in result.uses()}
    return wishes.pop() if len(wishes) == 1 else None


def _input_axes(node: ir.Node, axis: int) -> _Axes | None:
    """None if a row of its result along `axis` may need others."""
    result, rest = nodes.shape(node.outputs[0]), [None] * (len(node.inputs) - 1)
    data = nodes.shape(nodes.operands(node)[0]) if node.inputs else ()
    if node.op_type in _ELEMENT_WISE or _is_per_tensor(node):
        return _broadcast(node, axis)
    if node.op_type == "Transpose":
        return [nodes.order_of(node)[axis]]
    if node.op_type in nodes.RESHAPING:
        place = dims.product(result[:axis]), result[axis]
        same = (n for n, size in enumerate(data) if (dims.product(data[:n]), size) == place)
        return next(([n, *rest] for n in same), None)
    if (
        node.op_type in _PRODUCTS
        and len(data) > 1
        and len(nodes.shape(nodes.operands(node)[1])) > 1
    ):
        has_one_zero_point = all(dims.product(nodes.shape(v)) == 1 for v in node.inputs[2:3] if v)
        return [len(data) - 2, *rest] if axis == len(result) - 2 and has_one_zero_point else None
    if nodes.opset_of(node) >= _FROM_AN_AXIS_ON.get(node.op_type, np.inf):
        return (
            _broadcast(node, axis) if axis < nodes.attribute(node, "axis", -1) % len(data) else None
        )
    if node.op_type == "ReduceMean" and len(data) == len(result):
        return [axis, *rest] if axis not in (nodes.reduced_axes(node) or [axis]) else None
    return None


def _is_per_tensor(node: ir.Node) -> bool:
    is_quantiser = nodes.is_operator(node, quantisers.QUANTISE, quantisers.DEQUANTISE)
    return is_quantiser and dims.product(nodes.shape(nodes.operands(node)[1])) == 1


def _broadcast(node: ir.Node, axis: int) -> _Axes | None:
    result, axes = nodes.shape(node.outputs[0]), _Axes()
    for value in node.inputs:
        shape = nodes.shape(value) if value else ()
        own = axis - (len(result) - len(shape))
        if own >= 0 and shape[own] not in (1, result[axis]):  # Only a run shows if it repeats.
            return None
        axes.append(own if own >= 0 and shape[own] != 1 else None)
    return axes


def _worth_it(
    graph: ir.Graph, narrowed: dict[ir.Node, tuple[_Rows, _Axes]], selections: dict[ir.Node, _Rows]
) -> list[ir.Node]:
    """In order, the selections that spare a product some rows, and the nodes before them."""
    after_product: set[ir.Node] = set()
    for node in (each for each in graph if each in narrowed or each in selections):
        earlier = {each for each in node.predecessors() if each in narrowed}
        if node.op_type in _PRODUCTS or earlier & after_product:
            after_product.add(node)
    kept = after_product & set(selections)
    for node in reversed(graph):
        if node in narrowed and not kept.isdisjoint(node.successors()):
            kept.add(node)
    return [node for node in graph if node in kept]


def _on_few_rows(
    node: ir.Node, rows: _Rows, axes: _Axes, few: dict[ir.Value, ir.Value]
) -> ir.Value:
    rewrite = Rewrite(node)

    def picked(value: ir.Value, axis: int) -> ir.Value:
        if value in few:
            return few[value]
        source = nodes.producer(value, quantisers.DEQUANTISE)
        if source and _is_per_tensor(source):  # So that a product still finds its bytes.
            data, *settings = nodes.operands(source)
            return rewrite.operator(
                source.op_type, picked(data, axis), *settings, opset=nodes.opset_of(source)
            )
        return rewrite.operator("Gather", value, new_constant(np.array(rows.indices)), axis=axis)

    inputs = [
        value if value is None or axis is None else picked(value, axis)
        for value, axis in zip(node.inputs, axes, strict=True)
    ]
    if node.op_type not in nodes.RESHAPING:
        return rewrite.like_old(inputs)[0]
    shape = list(nodes.shape(node.outputs[0]))
    shape[rows.axis] = len(rows.indices)
    assert inputs[0] is not None
    return rewrite.reshape(inputs[0], shape)
