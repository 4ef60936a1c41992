"""The operators of ONNX Runtime's NCHWc layout, in which images have their channels in blocks.

Here such an image keeps ONNX's layout, with its channels padded to whole blocks. That is the same
to all nodes that the optimiser puts between these, and any other reader is refused.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tunery.errors import InputError
from tunery_compiler.frontend.expansions.microsoft.block_size import NCHWC, block_size
from tunery_compiler.frontend.expansions.microsoft.layers import WINDOW, fused_conv
from tunery_compiler.frontend.expansions.registry import Spelling, expands
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import new_constant

_BY_ELEMENT = (
    *("Add", "Mul", "Sum", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid"),
    *("Tanh", "Gelu", "FastGelu", "QuickGelu", "Swish"),
)
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_BLOCK = "channel_block"
_POOLING_OPSET = 19  # The first in which AveragePool has dilations.


@expands(NCHWC, "ReorderInput")
def into_blocks(spelling: Spelling, image: ir.Value, channels_last: int = 0) -> ir.Value:
    block = _block(spelling)
    if channels_last:
        image = spelling.transpose(image, windows.to_channels_first(4))
    if (padding := -spelling.shape(image, 4)[1] % block) == 0:
        return image
    return spelling.operator("Pad", image, spelling.sizes([0, 0, 0, 0, 0, padding, 0, 0]))


@expands(NCHWC, "ReorderOutput")
def out_of_blocks(
    spelling: Spelling, image: ir.Value, channels: int, channels_last: int = 0
) -> ir.Value:
    spare = spelling.shape(image, 4)[1] - channels
    spelling.require(spare in range(_block(spelling)), "it has another number of channels")
    image = spelling.slice(image, 1, 0, channels)
    return spelling.transpose(image, windows.to_channels_last(4)) if channels_last else image


@expands(NCHWC, "Conv", also=(*WINDOW, "activation", "activation_params", "group"))
def convolve(
    spelling: Spelling,
    image: ir.Value,
    weights: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
    **attributes: Any,
) -> ir.Value:
    if (stored := nodes.constant(weights)) is None or stored.ndim != 4:
        raise spelling.unsupported("weights that are no constant of four axes")
    block, (columns, depth, *window) = _block(spelling), stored.shape
    inner = block if depth >= block else 1  # Fewer channels than that are not in blocks.
    spelling.require(columns % block == depth % inner == 0, "its weights fill no whole blocks")
    blocks = stored.reshape(columns // block, depth // inner, *window, inner, block)
    filters = new_constant(blocks.transpose(0, 5, 1, 4, 2, 3).reshape(stored.shape))
    return fused_conv(spelling, image, filters, bias, residual, **attributes)


@expands(NCHWC, *_POOLS, also=(*WINDOW, "ceil_mode", "count_include_pad", "storage_order"))
def pool(spelling: Spelling, image: ir.Value, **attributes: Any) -> ir.Value:
    return spelling.operator(spelling.node.op_type, image, opset=_POOLING_OPSET, **attributes)


@expands(NCHWC, "Upsample")
def upsample(
    spelling: Spelling,
    image: ir.Value,
    scales: Sequence[int],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> ir.Value:
    return spelling.operator(
        *("Resize", image, None, spelling.number(scales, image)),
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode=coordinate_transformation_mode,
    )


def _block(spelling: Spelling) -> int:
    """The first node that asks has all others examined too, while they are as they were saved."""
    graph = spelling.node.graph
    assert isinstance(graph, ir.Graph)
    if _BLOCK not in spelling.node.meta:  # Those of an inlined branch come later than the others.
        members = [node for node in graph if node.domain == NCHWC and _BLOCK not in node.meta]
        if (size := block_size(members)) is None:
            raise _refusal("does not show which layout that was")
        _unblock_readers(graph, set(members))
        for node in members:
            node.meta[_BLOCK] = size
    return spelling.node.meta[_BLOCK]


def _unblock_readers(graph: ir.Graph, members: set[ir.Node]) -> None:
    blocked = set[ir.Value]()
    for node in graph:
        if node in members:
            blocked.update(node.outputs if node.op_type != "ReorderOutput" else ())
        elif not blocked.isdisjoint(nodes.operands(node)):
            if _splits_blocks(node):
                nodes.redirect(node.outputs[0], nodes.operands(node)[0])
                nodes.remove(node)
            elif _ignores_layout(node, blocked):
                blocked.update(node.outputs)
            else:
                raise _refusal(f"has a {node.op_type} node that depends on it")
    if any(value.is_graph_output() for value in blocked):
        raise _refusal("gives an output in it")


def _splits_blocks(node: ir.Node) -> bool:
    """Before an Add that broadcasts, the optimiser gives the blocks a last axis of their own."""
    match nodes.fixed_setting(node, 1) if nodes.is_operator(node, "Reshape") else None:
        case [0, _, 0, 0, _]:
            return True
    return False


def _ignores_layout(node: ir.Node, blocked: set[ir.Value]) -> bool:
    match nodes.fixed_setting(node, 1) if nodes.is_operator(node, "Reshape") else None:
        case [0, _, 0, 0]:  # Behind that Add.
            return True
    joins_blocks = node.op_type == "Concat" and nodes.attribute(node, "axis") in (1, -3)
    return (joins_blocks or node.op_type in _BY_ELEMENT) and all(
        value in blocked or nodes.number(value) is not None for value in nodes.operands(node)
    )


def _refusal(problem: str) -> InputError:
    return InputError(
        "unsupported_operator",
        f"ONNX Runtime saved this model in a layout for one kind of CPU ({NCHWC}), and the file "
        f"{problem}. Compile the original model, or save it again with ORT_ENABLE_EXTENDED.",
    )
