"""Moves the element-wise nodes behind each kernel into its epilogue.

They may branch and join again, as in x * sigmoid(x) or an exporter's spelled-out GELU, so long as
only the last one's result is needed elsewhere. The order in which an exporter wrote the branches of
a sum has no effect on the workloads, so that the same layers find the same records.
"""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.epilogue import (
    RESULT,
    Epilogue,
    OperandKind,
    Step,
    operand_name,
    step_name,
)
from tunery_compiler.workloads.signature import Shape

Term = ir.Value | float

_MOST_STEPS = 16
# A schedule gets its epilogue as one expression, in which a step may name its argument many times.
_MOST_MENTIONS = 256
_MENTIONS = {"square": 2, "cube": 3, "leaky_relu": 3, "hard_swish": 2, "gelu": 2, "tanh_gelu": 5}
_COMMUTATIVE = ("add", "multiply")
_POWERS = {2.0: "square", 3.0: "cube"}
_PLAIN = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "PRelu": "leaky_relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Erf": "erf",
    "HardSwish": "hard_swish",
}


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


def _operation(node: ir.Node) -> tuple[str, list[Term]] | None:
    """The epilogue operation that does the node's work, and its arguments."""
    inputs: list[Term] = [*nodes.operands(node)]
    match node.op_type if node.domain == "" else None:
        case "Div" if (scaling := nodes.scaling(node)) and not nodes.shape(nodes.operands(node)[1]):
            return "multiply", [*scaling]  # Which is several times faster.
        # By an array of one element. At fixed sizes, stored records' keys have the division.
        case "Div" if (scaling := nodes.scaling(node)) and not nodes.is_fixed(node.outputs[0]):
            return "multiply", [scaling[0], new_constant(np.full(1, scaling[1], np.float32))]
        case str(op_type) if op_type in _PLAIN:
            return _PLAIN[op_type], inputs
        case "Pow" if (exponent := nodes.number(nodes.operands(node)[1])) in _POWERS:
            return _POWERS[exponent], inputs[:1]
        case "Relu":
            return "at_least", [*inputs, 0.0]
        case "LeakyRelu":
            return "leaky_relu", [*inputs, nodes.attribute(node, "alpha", 0.01)]
        case "HardSigmoid":
            slope, offset = nodes.attribute(node, "alpha", 0.2), nodes.attribute(node, "beta", 0.5)
            return "hard_sigmoid", [*inputs, slope, offset]
        case "Gelu":
            is_tanh = nodes.attribute(node, "approximate") == "tanh"
            return "tanh_gelu" if is_tanh else "gelu", inputs
        case "Clip":
            # The bounds are attributes before opset 11, and optional inputs since.
            data, low, high = [*node.inputs, None, None][:3]
            largest = float(np.finfo(np.float32).max)
            assert data is not None
            return "clip", [
                data,
                low or max(nodes.attribute(node, "min", -largest), -largest),
                high or min(nodes.attribute(node, "max", largest), largest),
            ]
    return None


def _fusable_run(kernel: ir.Node, position: dict[ir.Node, int]) -> list[ir.Node]:
    """The longest run of followers, in the graph's order, that leaves a single result."""
    shape = nodes.shape(kernel.outputs[0])
    inside = [kernel.outputs[0]]
    members: list[ir.Node] = []
    longest, mentions = 0, {kernel.outputs[0]: 1}

    def waiting(values: list[ir.Value]) -> list[ir.Node]:
        return [node for value in values for node in value.consumers() if node not in members]

    while len(members) < _MOST_STEPS and not inside[-1].is_graph_output():
        followers = waiting(inside)
        if not followers or any(node not in position for node in followers):  # In a subgraph.
            break
        node = min(followers, key=position.__getitem__)
        if not _can_join(node, shape):
            break
        # Random sums come near 0, and dividing by them would fail every candidate's check.
        if node.op_type == "Div" and node.inputs[1] in inside:
            break
        each = _MENTIONS.get(found[0], 1) if (found := _operation(node)) else 1
        mentions[node.outputs[0]] = each * sum(mentions.get(v, 0) for v in nodes.operands(node))
        if mentions[node.outputs[0]] > _MOST_MENTIONS:
            break
        members.append(node)
        if not waiting(inside) and node.op_type != "Reshape":
            longest = len(members)
        inside.append(node.outputs[0])
    return members[:longest]


def _can_join(node: ir.Node, kernel_shape: Shape) -> bool:
    if not nodes.has_shape(node.outputs[0]):
        return False
    shape = nodes.shape(node.outputs[0])
    if shape[-1:] != kernel_shape[-1:] or dims.product(shape) != dims.product(kernel_shape):
        return False
    if nodes.is_operator(node, "Reshape"):  # It keeps the channels, and so changes nothing.
        return True
    return _operation(node) is not None and all(_fits(v, shape) for v in nodes.operands(node))


def _fits(value: ir.Value, shape: Shape) -> bool:
    if not nodes.has_shape(value):
        return False
    if nodes.shape(value) == shape:
        return True
    is_spread = _is_number(value) or (value.const_value is not None and dims.is_fixed(shape[-1]))
    is_loadable = is_spread or dims.product(nodes.shape(value)) == shape[-1]
    return is_loadable and nodes.varies_by_channel_only(nodes.shape(value), shape)


def _is_number(value: ir.Value) -> bool:
    """A number is part of the workload. An array, however small, is taken for a weight."""
    data = nodes.constant(value)
    return data is not None and data.ndim == 0 and bool(np.isfinite(data))


def _fuse(node: ir.Node, kernel: nodes.KernelOp, members: list[ir.Node]) -> ir.Node:
    shape = nodes.shape(members[-1].outputs[0])
    names = {node.outputs[0]: RESULT}
    operands: dict[ir.Value, OperandKind] = {}

    def argument(term: Term) -> str | float:
        if not isinstance(term, ir.Value):
            return term
        if term in names:
            return names[term]
        data, operand = nodes.constant(term), term
        if data is not None and data.size == 1:
            if _is_number(term):
                return float(data)
            operand = new_constant(np.full(dims.typical(shape[-1]), data.item(), np.float32))
        names[term] = operand_name(len(operands))
        operands[operand] = (
            "channel" if dims.product(nodes.shape(operand)) == shape[-1] else "element"
        )
        return names[term]

    steps: list[Step] = []
    for member in members:
        if member.op_type == "Reshape":
            names[member.outputs[0]] = names[nodes.operands(member)[0]]
            continue
        found = _operation(member)
        assert found is not None
        operation, arguments = found[0], list(map(argument, found[1]))
        if operation in _COMMUTATIVE:
            arguments.sort(key=str, reverse=True)
        names[member.outputs[0]] = step_name(len(steps))
        steps.append(Step(operation=operation, arguments=tuple(arguments)))

    epilogue = Epilogue(operands=tuple(operands.values()), steps=tuple(steps))
    kernel.workload = kernel.workload.model_copy(update={"epilogue": epilogue})
    nodes.absorb(node, members)
    # The kernel takes its last member's place, where every operand is ready.
    members[-1].meta["sources"] = nodes.sources_of(node)
    rewrite = Rewrite(members[-1])
    result = rewrite.kernel(kernel, [*nodes.operands(node), *operands], shape)
    rewrite.finish(result)
    fused = result.producer()
    assert node.graph is not None and fused is not None
    node.graph.remove([node, *members[:-1]], safe=True)
    return fused
