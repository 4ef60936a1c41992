"""Turns element-wise nodes into the steps of an epilogue."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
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


def operation_of(node: ir.Node) -> tuple[str, list[Term]] | None:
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


def is_number(value: ir.Value) -> bool:
    """A number is part of the workload. An array, however small, is taken for a weight."""
    data = nodes.constant(value)
    return data is not None and data.ndim == 0 and bool(np.isfinite(data))


class EpilogueWriter:
    """A step for each node. `shape` is that of the result."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._kinds: list[OperandKind] = []
        self._steps: list[Step] = []
        self.operands: list[ir.Value] = []

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(operands=tuple(self._kinds), steps=tuple(self._steps))

    @property
    def last_name(self) -> str:
        return step_name(len(self._steps) - 1)

    def write(self, result: ir.Value, members: list[ir.Node]) -> None:
        names = {result: RESULT}

        def argument(term: Term) -> str | float:
            if not isinstance(term, ir.Value):
                return term
            if term not in names:
                data, operand = nodes.constant(term), term
                if data is not None and data.size == 1:
                    if is_number(term):
                        return float(data)
                    channels = dims.typical(self._shape[-1])
                    operand = new_constant(np.full(channels, data.item(), np.float32))
                names[term] = self.operand(operand, self.kind_of(operand))
            return names[term]

        for member in members:
            if found := operation_of(member):
                names[member.outputs[0]] = self.step(found[0], *map(argument, found[1]))
            else:  # A Reshape.
                names[member.outputs[0]] = names[nodes.operands(member)[0]]

    def kind_of(self, operand: ir.Value) -> OperandKind:
        size = dims.product(nodes.shape(operand))
        return "channel" if size == self._shape[-1] else "scalar" if size == 1 else "element"

    def operand(self, value: ir.Value, kind: OperandKind) -> str:
        self.operands.append(value)
        self._kinds.append(kind)
        return operand_name(len(self.operands) - 1)

    def step(self, operation: str, *arguments: str | float) -> str:
        if operation in _COMMUTATIVE:
            arguments = tuple(sorted(arguments, key=str, reverse=True))
        self._steps.append(Step(operation=operation, arguments=arguments))
        return self.last_name
