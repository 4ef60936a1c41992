"""Finds the runs of nodes with which a file rounds a layer's float32 input to fewer bits."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.workloads.rounding import LEAST_STEP, ROW_STEPS, InputRounding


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


def is_round_trip(cast: ir.Node) -> bool:
    """Whether it casts float32 to bfloat16, only for that to be cast straight back."""
    if not nodes.is_operator(cast, "Cast") or cast.outputs[0].dtype != ir.DataType.BFLOAT16:
        return False
    (data,), (result,) = nodes.operands(cast), cast.outputs
    is_undone = all(
        nodes.is_operator(user, "Cast") and nodes.attribute(user, "to") == ir.DataType.FLOAT
        for user in result.consumers()
    )
    is_float = data.dtype == ir.DataType.FLOAT and nodes.has_shape(data)
    return is_float and is_undone and not result.is_graph_output()


def _to_bfloat16(value: ir.Value) -> Rounding:
    if (own := nodes.producer(value)) and nodes.is_own(own, nodes.IN_BFLOAT16):
        return Rounding("bfloat16", nodes.operands(own)[0], [own], own)
    back = _made_by(value, "Cast", 1)
    there = _made_by(nodes.operands(back)[0], "Cast", 1)
    types = [nodes.attribute(cast, "to") for cast in (there, back)]
    _require(types == [ir.DataType.BFLOAT16, ir.DataType.FLOAT])
    return Rounding("bfloat16", nodes.operands(there)[0], [there, back], there)


def _by_rows(value: ir.Value) -> Rounding:
    """Round(x / step) * step, for x = data * balance, and a step that follows from its range."""
    members = list[ir.Node]()

    def inputs(result: ir.Value, op_type: str, count: int = 2) -> list[ir.Value]:
        members.insert(0, _made_by(result, op_type, count))
        return nodes.operands(members[0])

    rounded, step = inputs(value, "Mul")
    (ratio,), rounder = inputs(rounded, "Round", 1), members[0]
    rows, divisor = inputs(ratio, "Div")
    even_step, least = inputs(step, "Max")
    span, count = inputs(even_step, "Div")
    _require(divisor is step and _is_scalar(count, ROW_STEPS) and _is_scalar(least, LEAST_STEP))
    axes = list[int]()
    for end, op_type in zip(inputs(span, "Sub"), ("Max", "Min"), strict=True):
        extreme, zero = inputs(end, op_type)
        source, *given = inputs(extreme, f"Reduce{op_type}", 1)
        _require(_is_scalar(zero, 0))
        named = nodes.constant(given[0]) if given else nodes.attribute(members[0], "axes")
        is_kept = nodes.attribute(members[0], "keepdims", 1)
        _require(source is rows and is_kept and named is not None and len(named) == 1)
        axes += np.ravel(np.asarray(named)).tolist()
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
