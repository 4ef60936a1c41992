"""Finds the runs of nodes with which a file rounds a layer's float32 input to fewer bits."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.workloads.rounding import LEAST_STEP, STEPS, InputRounding


@dataclass(frozen=True)
class Rounding:
    kind: InputRounding
    data: ir.Value
    members: list[ir.Node]
    rounder: ir.Node  # The member that drops the bits.
    axis: int = -1  # Along which a row lies.
    balance: Array | None = None


class _NoMatch(Exception):
    pass


def rounding_of(value: ir.Value) -> Rounding | None:
    """It needs no shapes, so it also serves a graph as it was uploaded."""
    for match in (_to_bfloat16, _by_rows):
        try:
            return match(value)
        except _NoMatch:
            continue
    return None


def _to_bfloat16(value: ir.Value) -> Rounding:
    back = _made_by(value, "Cast", 1)
    there = _made_by(nodes.operands(back)[0], "Cast", 1)
    types = [nodes.attribute(cast, "to") for cast in (there, back)]
    _require(types == [ir.DataType.BFLOAT16, ir.DataType.FLOAT])
    return Rounding("bfloat16", nodes.operands(there)[0], [there, back], there)


def _by_rows(value: ir.Value) -> Rounding:
    """Round((x - low) / step) * step + low, for x = data * balance."""
    members = list[ir.Node]()

    def inputs(result: ir.Value, op_type: str, count: int = 2) -> list[ir.Value]:
        members.insert(0, _made_by(result, op_type, count))
        return nodes.operands(members[0])

    scaled, low = inputs(value, "Add")
    rounded, step = inputs(scaled, "Mul")
    (ratio,), rounder = inputs(rounded, "Round", 1), members[0]
    shifted, divisor = inputs(ratio, "Div")
    rows, subtracted = inputs(shifted, "Sub")
    even_step, least = inputs(step, "Max")
    span, count = inputs(even_step, "Div")
    high, lowest = inputs(span, "Sub")
    _require(divisor is step and subtracted is low and lowest is low)
    _require(_is_scalar(count, STEPS) and _is_scalar(least, LEAST_STEP))
    axes = list[int]()
    for end, op_type in ((low, "ReduceMin"), (high, "ReduceMax")):
        source, *given = inputs(end, op_type, 1)
        named = nodes.constant(given[0]) if given else nodes.attribute(members[0], "axes")
        is_kept = nodes.attribute(members[0], "keepdims", 1)
        _require(source is rows and is_kept and named is not None and len(named) == 1)
        axes += np.ravel(named).tolist()
    data, balance = inputs(rows, "Mul")
    _require(axes[0] == axes[1] and balance.const_value is not None)
    return Rounding("rows", data, members, rounder, axes[0], nodes.constant(balance))


def _made_by(value: ir.Value, op_type: str, fewest_inputs: int) -> ir.Node:
    node = nodes.producer(value, op_type)
    if node is None or not fewest_inputs <= len(nodes.operands(node)) <= 2:
        raise _NoMatch
    return node


def _is_scalar(value: ir.Value, number: float) -> bool:
    data = nodes.constant(value)
    return data is not None and data.ndim == 0 and bool(data == np.float32(number))


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch
