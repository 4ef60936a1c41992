"""How many rounds a simplified graph's Loop makes, as far as that shows before a run."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims

_COPIES = ("Cast", "Identity", *nodes.RESHAPING)
# The sign of the second input's lead while each holds.
_COMPARISONS = {"Less": 1, "LessOrEqual": 1, "Greater": -1, "GreaterOrEqual": -1}
_MOST_FLOAT_STEPS = 2**23  # Later, adding a step may leave a float32 as it is.

_Line = tuple[float, float]  # A number's value in the first round, and what each round adds.


def never_leaves_early(loop: ir.Node) -> bool:
    """Whether its condition is true in every round."""
    body, condition = nodes.attribute(loop, "body"), [*loop.inputs, None, None][1]
    goes_on = body.outputs[0] is body.inputs[1] or nodes.number(body.outputs[0])
    return bool(goes_on and (condition is None or nodes.number(condition)))


def trip_count(loop: ir.Node, inputs: Mapping[str, Array]) -> float | None:
    """The most rounds that it allows itself: infinite if it has no count, and None if unknown."""
    count = [*loop.inputs, None][0]
    return math.inf if count is None else _number(count, inputs)


def rounds_by_counter(loop: ir.Node, inputs: Mapping[str, Array]) -> float:
    """For a condition such as `i < n`, which is how a `while` is exported. Else infinite."""
    body = nodes.attribute(loop, "body")

    def line(value: ir.Value) -> _Line | None:
        value = _original(value)
        if (number := _number(value, inputs)) is not None:
            return number, 0
        if value is body.inputs[0]:
            return 0, 1
        if value in body.inputs[2:]:
            place = list(body.inputs).index(value)
            given = loop.inputs[place]
            first = None if given is None else _number(given, inputs)
            step = _step(value, _original(body.outputs[place - 1]), inputs)
            return None if first is None or step is None else (first, step)
        if (node := nodes.producer(value, "Add", "Sub")) is None:
            return None
        variable, fixed = nodes.operands(node)
        found = None if (number := _number(fixed, inputs)) is None else line(variable)
        if found is None or number is None:
            return None
        return found[0] + (number if node.op_type == "Add" else -number), found[1]

    def rounds(condition: ir.Value) -> float:
        if both := nodes.producer(condition := _original(condition), "And"):
            return min(map(rounds, nodes.operands(both)))
        if (node := nodes.producer(condition, *_COMPARISONS)) is None:
            return math.inf
        one, other = map(line, nodes.operands(node))
        if one is None or other is None:
            return math.inf
        lead, gain = (_COMPARISONS[node.op_type] * (b - a) for a, b in zip(one, other, strict=True))
        found = max(lead, 0) / -gain + 2 if gain < 0 else math.inf
        dtype = nodes.operands(node)[0].dtype
        is_exact = dtype is not None and dtype.is_integer()
        return found if is_exact or found <= _MOST_FLOAT_STEPS else math.inf

    return rounds(body.outputs[0])


def _step(before: ir.Value, after: ir.Value, inputs: Mapping[str, Array]) -> float | None:
    if after is before:
        return 0
    if node := nodes.producer(after, "Add", "Sub"):
        first, second = map(_original, nodes.operands(node))
        if first is before and (step := _number(second, inputs)) is not None:
            return step if node.op_type == "Add" else -step
        if second is before and node.op_type == "Add":
            return _number(first, inputs)
    return None


def _number(value: ir.Value, inputs: Mapping[str, Array]) -> float | None:
    """A constant, an open size at its typical value, or one of the model's `inputs`."""
    value = _original(value)
    if nodes.holds_open_sizes(value) and (sizes := nodes.integers(value)) is not None:
        return dims.typical(sizes.item()) if sizes.size == 1 else None
    if value.is_graph_input() and (given := inputs.get(str(value.name))) is not None:
        return float(given.item()) if given.size == 1 else None
    return nodes.number(value)


def _original(value: ir.Value) -> ir.Value:
    while node := nodes.producer(value, *_COPIES):
        value = nodes.operands(node)[0]
    return value
