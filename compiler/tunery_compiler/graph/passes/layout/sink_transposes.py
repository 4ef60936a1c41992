"""Moves the transposes behind kernels down the graph, until the next kernel's cancels them.

Requires kernels wrapped in transposes. Ensures that the nodes between kernels work on channels-last
data, wherever they can.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "PRelu", "Clip", "Concat"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Mish", "Softplus", "HardSigmoid", "HardSwish"),
    *("Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Neg", "Abs", "Reciprocal"),
)
_CUTTING = ("Split", "Slice")


def sink_transposes(graph: ir.Graph) -> None:
    feeds_kernel = _feeding_kernels(graph)
    for node in graph:
        values = (*nodes.operands(node), *node.outputs)
        if node.domain != "" or not all(map(nodes.has_elements, values)):
            continue
        if node.op_type == "Transpose":
            _merge(node)
        elif node.op_type in _BROADCASTING:
            _sink_broadcasting(node, node in feeds_kernel)
        elif _is_quantiser(node):
            _sink_quantiser(node)
        elif node.op_type in _CUTTING:
            _sink_cutting(node)
        elif node.op_type == "Pad":
            _sink_padding(node)
        elif node.op_type == "Reshape":
            _sink_channel_shuffle(node)


def transposed(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """If a Transpose makes `value`: its input and its order of axes."""
    if (producer := nodes.producer(value, "Transpose")) is None:
        return None
    return nodes.operands(producer)[0], nodes.order_of(producer)


def _channels_last_form(value: ir.Value) -> ir.Value | None:
    found, rank = transposed(value), len(nodes.shape(value))
    return found[0] if found and rank > 2 and found[1] == windows.to_channels_first(rank) else None


def _feeding_kernels(graph: ir.Graph) -> set[ir.Node]:
    """The nodes past which a sinking transpose meets one that cancels it."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if nodes.is_operator(node, "Transpose"):
            order = list(nodes.attribute(node, "perm", []))
            if order == windows.to_channels_last(len(order)):
                found.add(node)
        elif any(user in found for output in node.outputs for user in output.consumers()) and (
            nodes.is_operator(node, *_BROADCASTING, *_CUTTING, "Pad") or _is_quantiser(node)
        ):
            found.add(node)
    return found


def _merge(node: ir.Node) -> None:
    inner, outer = transposed(nodes.operands(node)[0]), transposed(node.outputs[0])
    if inner and outer:
        rewrite = Rewrite(node)
        rewrite.finish(rewrite.transpose(inner[0], [inner[1][axis] for axis in outer[1]]))


def _sink_broadcasting(node: ir.Node, feeds_kernel: bool) -> None:
    rank = len(nodes.shape(node.outputs[0]))
    to_first, to_last = windows.to_channels_first(rank), windows.to_channels_last(rank)
    forms = {value: _channels_last_form(value) for value in nodes.operands(node)}
    sunk = {value: form for value, form in forms.items() if form and len(nodes.shape(form)) == rank}
    others = [value for value in forms if value not in sunk and value.const_value is None]
    adds_copy = any(sum(size != 1 for size in nodes.shape(v)) > 1 for v in others)
    if not sunk or (adds_copy and not feeds_kernel):
        return
    rewrite = Rewrite(node)

    def channels_last(value: ir.Value | None) -> ir.Value | None:
        if value in sunk:
            return sunk[value]
        if value is None or not (sizes := nodes.shape(value)):
            return value
        return rewrite.transpose(
            rewrite.reshape(value, (1,) * (rank - len(sizes)) + sizes), to_last
        )

    changed = {"axis": to_first[nodes.attribute(node, "axis")]} if node.op_type == "Concat" else {}
    (result,) = rewrite.like_old([channels_last(value) for value in node.inputs], **changed)
    rewrite.finish(rewrite.transpose(result, to_first))


def _is_quantiser(node: ir.Node) -> bool:
    is_dynamic = nodes.is_operator(node, "DynamicQuantizeLinear")
    return quantisers.keeps_bytes(node.graph) and bool(is_dynamic or quantisers.quantiser(node))


def _sink_quantiser(node: ir.Node) -> None:
    data, *settings = nodes.operands(node)
    if (form := _channels_last_form(data)) is None:
        return
    rewrite, to_first = Rewrite(node), windows.to_channels_first(len(nodes.shape(data)))
    changed: dict[str, Any] = {}
    if (axis := nodes.attribute(node, "axis")) is not None:
        changed["axis"] = to_first[axis]
    result, *others = rewrite.like_old([form, *settings], **changed)
    rewrite.finish(rewrite.transpose(result, to_first), *others)


def _sink_cutting(node: ir.Node) -> None:
    data, *settings = node.inputs
    assert data is not None
    if (form := _channels_last_form(data)) is None:
        return
    to_first = windows.to_channels_first(len(nodes.shape(data)))
    changed: dict[str, Any] = {}
    if node.op_type == "Split":
        changed["axis"] = to_first[nodes.attribute(node, "axis", 0)]
    elif len(settings) > 2 and (axes := nodes.constant(settings[2])) is not None:
        settings[2] = new_constant(np.take(to_first, axes).astype(axes.dtype))
    else:
        return
    rewrite = Rewrite(node)
    parts = rewrite.like_old([form, *settings], **changed)
    rewrite.finish(*(rewrite.transpose(part, to_first) for part in parts))


def _sink_padding(node: ir.Node) -> None:
    data, pads = nodes.operands(node)[0], nodes.setting(node, 1)
    if (form := _channels_last_form(data)) is None or pads is None or any(node.inputs[3:]):
        return
    rewrite, rank = Rewrite(node), len(nodes.shape(data))
    moved = [pads[side + axis] for side in (0, rank) for axis in windows.to_channels_last(rank)]
    (result,) = rewrite.like_old([form, rewrite.sizes(moved), *node.inputs[2:]])
    rewrite.finish(rewrite.transpose(result, windows.to_channels_first(rank)))


def _sink_channel_shuffle(node: ir.Node) -> None:
    """The channels are cut into groups, transposed and joined again. `node` does the last."""
    shape, grouped = nodes.shape(node.outputs[0]), transposed(nodes.operands(node)[0])
    cutting = grouped and nodes.producer(grouped[0], "Reshape")
    if not grouped or not cutting or grouped[1] != [0, 2, 1, *range(3, len(shape) + 1)]:
        return
    image = nodes.operands(cutting)[0]
    batch, groups, size, *space = nodes.shape(grouped[0])
    joined = (batch, groups * size, *space)
    is_shuffle = nodes.has_shape(image) and nodes.shape(image) == shape == joined
    if not is_shuffle or (form := _channels_last_form(image)) is None:
        return
    rewrite = Rewrite(node)
    rewrite.cover([cutting])
    rows = rewrite.reshape(form, (batch * dims.product(space), groups, size))
    shuffled = rewrite.reshape(rewrite.transpose(rows, (0, 2, 1)), nodes.shape(form))
    rewrite.finish(rewrite.transpose(shuffled, windows.to_channels_first(len(shape))))
