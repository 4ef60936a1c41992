"""What a symbol needs and gives when it predicts: its nodes, inputs and outputs."""

from collections.abc import Container

from tunery_formats.mxnet.operators import OPERATORS, Call
from tunery_formats.mxnet.symbol import VARIABLE, Node, Symbol

_GLUON_PARAMETER_MARKS = {"__shape__", "__lr_mult__", "__wd_mult__"}


def used_inputs(node: Node) -> list[tuple[Node, int]]:
    """Without labels, which only training reads."""
    operator = OPERATORS.get(node.operator)
    return node.inputs[:1] if operator and operator.takes_label else node.inputs


def needed_nodes(symbol: Symbol) -> list[Node]:
    needed = {node for node, _ in symbol.heads}
    for node in reversed(symbol.nodes):
        if node in needed:
            needed.update(source for source, _ in used_inputs(node))
    return [node for node in symbol.nodes if node in needed]


def input_names(nodes: list[Node], parameters: Container[str]) -> list[str]:
    variables = dict.fromkeys(node.name for node in nodes if node.operator == VARIABLE)
    return [name for name in variables if name not in parameters]


def weight_names(nodes: list[Node]) -> list[str]:
    """The variables that are surely no inputs. The file does not tell the two apart."""
    weights: list[Node] = []
    for node in nodes:
        if operator := OPERATORS.get(node.operator):
            weights += [source for source, _ in node.inputs[operator.weights]]
        elif node.attributes.keys() >= _GLUON_PARAMETER_MARKS:
            weights.append(node)
    return list(dict.fromkeys(node.name for node in weights if node.operator == VARIABLE))


def output_names(symbol: Symbol) -> list[str]:
    """As MXNet's `list_outputs()` has them, with a number added where names collide."""
    taken = {node.name for node in symbol.nodes if node.operator == VARIABLE}
    names = []
    for position, (node, index) in enumerate(symbol.heads):
        name = _output_name(node, index)
        while name in taken:
            name = f"{name}_{position}"
        taken.add(name)
        names.append(name)
    return names


def _output_name(node: Node, index: int) -> str:
    operator = OPERATORS.get(node.operator)
    suffix = operator.name_output(Call(node.attributes), index) if operator else "output"
    return f"{node.name}_{suffix}" if node.name else suffix
