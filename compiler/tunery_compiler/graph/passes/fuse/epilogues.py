"""Moves the element-wise nodes behind each kernel into its epilogue.

They may branch and join again, as in x * sigmoid(x) or an exporter's spelled-out GELU, so long as
only the last one's result is needed elsewhere. The order in which an exporter wrote the branches of
a sum has no effect on the workloads, so that the same layers find the same records.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.passes.fuse.operations import EpilogueWriter, is_number, operation_of
from tunery_compiler.graph.passes.fuse.requantisation import RequantisationWriter, fusable_quantiser
from tunery_compiler.graph.quantisers import DEQUANTISE, QUANTISE
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.signature import Shape

_MOST_STEPS = 16
# A schedule gets its epilogue as one expression, in which a step may name its argument many times.
_MOST_MENTIONS = 256
_MENTIONS = {"square": 2, "cube": 3, "leaky_relu": 3, "hard_swish": 2, "gelu": 2, "tanh_gelu": 5}


def fuse_epilogues(graph: ir.Graph) -> None:
    position = {node: n for n, node in enumerate(graph)}
    depths = _kernels_before(graph)
    # Where two kernels' results meet, the one on the longer branch takes the sum.
    for node in sorted(graph, key=depths.__getitem__, reverse=True):
        kernel = nodes.kernel_of(node)
        if kernel and kernel.workload.takes_epilogue and (members := _fusable_run(node, position)):
            fused = _fuse(node, kernel, members)
            position[fused] = position[members[-1]]


def _kernels_before(graph: ir.Graph) -> dict[ir.Node, int]:
    """For each node, how many the longest path to it has."""
    depths: dict[ir.Node, int] = {}
    for node in graph:
        earlier = (each for each in node.predecessors() if each in depths)
        depths[node] = max((depths[e] + bool(nodes.kernel_of(e)) for e in earlier), default=0)
    return depths


def _fusable_run(kernel: ir.Node, position: dict[ir.Node, int]) -> list[ir.Node]:
    """The longest run of followers, in the graph's order, that leaves a single result."""
    shape, work = nodes.shape(kernel.outputs[0]), nodes.kernel_of(kernel)
    takes_scalars = bool(work and work.workload.is_quantised)
    inside = [kernel.outputs[0]]
    members: list[ir.Node] = []
    longest, mentions = 0, {kernel.outputs[0]: 1}

    def waiting(values: list[ir.Value]) -> list[ir.Node]:
        return [node for value in values for node in value.consumers() if node not in members]

    def length() -> int:
        return sum(not nodes.is_operator(member, QUANTISE, DEQUANTISE) for member in members)

    while length() < _MOST_STEPS and not inside[-1].is_graph_output():
        followers = waiting(inside)
        if not followers or any(node not in position for node in followers):  # In a subgraph.
            break
        node = min(followers, key=position.__getitem__)
        if not _can_join(node, shape, takes_scalars):
            break
        # Random sums come near 0, and dividing by them would fail every candidate's check.
        if node.op_type == "Div" and node.inputs[1] in inside:
            break
        each = _MENTIONS.get(found[0], 1) if (found := operation_of(node)) else 1
        mentions[node.outputs[0]] = each * sum(mentions.get(v, 0) for v in nodes.operands(node))
        if mentions[node.outputs[0]] > _MOST_MENTIONS:
            break
        members.append(node)
        if not waiting(inside) and node.op_type != "Reshape":
            longest = len(members)
        inside.append(node.outputs[0])
    return members[:longest]


def _can_join(node: ir.Node, kernel_shape: Shape, takes_scalars: bool) -> bool:
    if not nodes.has_shape(node.outputs[0]):
        return False
    shape = nodes.shape(node.outputs[0])
    if shape[-1:] != kernel_shape[-1:] or dims.product(shape) != dims.product(kernel_shape):
        return False
    # The first keeps the channels, and so changes nothing.
    if nodes.is_operator(node, "Reshape") or fusable_quantiser(node):
        return True
    is_float = node.outputs[0].dtype == nodes.operands(node)[0].dtype == ir.DataType.FLOAT
    fit = (_fits(value, shape, takes_scalars) for value in nodes.operands(node))
    return is_float and operation_of(node) is not None and all(fit)


def _fits(value: ir.Value, shape: Shape, takes_scalars: bool) -> bool:
    if not nodes.has_shape(value):
        return False
    if nodes.shape(value) == shape:
        return True
    is_spread = is_number(value) or (value.const_value is not None and dims.is_fixed(shape[-1]))
    is_loadable = is_spread or dims.product(nodes.shape(value)) in (shape[-1], *[1] * takes_scalars)
    return is_loadable and nodes.varies_by_channel_only(nodes.shape(value), shape)


def _fuse(node: ir.Node, kernel: nodes.KernelOp, members: list[ir.Node]) -> ir.Node:
    (last,), work = members[-1].outputs, kernel.workload
    is_quantised = work.is_quantised or any(map(fusable_quantiser, members))
    writer = (RequantisationWriter if is_quantised else EpilogueWriter)(nodes.shape(last))
    writer.write(node.outputs[0], members)
    dtypes = work.dtypes.model_copy(update={"outputs": nodes.dtype(last)})
    kernel.workload = work.model_copy(update={"epilogue": writer.epilogue, "dtypes": dtypes})
    nodes.absorb(node, members)
    # The kernel takes its last member's place, where every operand is ready.
    members[-1].meta["sources"] = nodes.sources_of(node)
    rewrite = Rewrite(members[-1])
    result = rewrite.kernel(kernel, [*nodes.operands(node), *writer.operands], nodes.shape(last))
    rewrite.finish(result)
    fused = result.producer()
    assert node.graph is not None and fused is not None
    node.graph.remove([node, *members[:-1]], safe=True)
    return fused
