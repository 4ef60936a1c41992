"""Moves the transposes behind kernels down the graph, until the next kernel's cancels them.

Requires kernels wrapped in transposes. Ensures that element-wise nodes and concatenations between
kernels work on channels-last data.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite

_ANY_LAYOUT = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "PRelu", "Clip", "Concat"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Mish", "Softplus", "HardSigmoid", "HardSwish"),
    *("Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Neg", "Abs", "Reciprocal"),
)


def sink_transposes(graph: ir.Graph) -> None:
    for node in graph:
        if not nodes.is_operator(node, "Transpose", *_ANY_LAYOUT):
            continue
        if all(map(nodes.has_elements, nodes.operands(node))):
            (_merge if node.op_type == "Transpose" else _sink)(node)


def transposed(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """If a Transpose makes `value`: its input and its order of axes."""
    producer = value.producer()
    if producer is None or producer.graph is None or not nodes.is_operator(producer, "Transpose"):
        return None
    backwards = reversed(range(len(nodes.shape(value))))
    return nodes.operands(producer)[0], list(nodes.attribute(producer, "perm", backwards))


def _merge(node: ir.Node) -> None:
    inner, outer = transposed(nodes.operands(node)[0]), transposed(node.outputs[0])
    if inner and outer:
        rewrite = Rewrite(node)
        rewrite.finish(rewrite.transpose(inner[0], [inner[1][axis] for axis in outer[1]]))


def _sink(node: ir.Node) -> None:
    rank = len(nodes.shape(node.outputs[0]))
    to_first, to_last = windows.to_channels_first(rank), windows.to_channels_last(rank)
    origins = {value: transposed(value) for value in nodes.operands(node)}
    sunk = {value: found[0] for value, found in origins.items() if found and found[1] == to_first}
    if rank < 3 or not sunk:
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
    result = rewrite.like_old([channels_last(value) for value in node.inputs], **changed)
    rewrite.finish(rewrite.transpose(result, to_first))
