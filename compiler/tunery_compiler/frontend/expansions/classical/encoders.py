"""Operators that look numbers up in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.classical.values import (
    DOUBLE,
    FLOAT,
    INT64,
    converted,
    guarded,
)
from tunery_compiler.frontend.expansions.registry import ML, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.kernels.routines.lookup import Lookup

_LISTS = {"floats": "float32", "int64s": "int64", "tensor": None}
_MATCHES_NAN = 4  # From this opset on.


def _looked_up(spelling: Spelling, data: ir.Value, keys: Array, values: Array) -> ir.Value:
    """The last value is for what equals no key. Of equal keys, the first counts."""
    spelling.require(keys.size, "it has no keys")
    rising, places = np.unique(keys, return_index=True)
    table = new_constant(values[[*places, -1]])
    assert table.dtype is not None
    result = spelling.shape(data), table.dtype
    return spelling.routine(Lookup(), [data, new_constant(rising), table], [result])[0]


@expands(ML, "OneHotEncoder")
def one_hot(
    spelling: Spelling,
    data: ir.Value,
    cats_int64s: Sequence[int],
    zeros: int = 1,
) -> ir.Value:
    """A float loses its fraction. Of equal categories, the last counts."""
    op, whole = spelling.operator, converted(spelling, data, INT64)
    if data.dtype in (FLOAT, DOUBLE):  # CPUs differ in the integer that they make of NaN.
        whole = op("Where", op("IsNaN", data), spelling.number(-(2**63), whole), whole)
    columns = np.arange(len(cats_int64s))
    keys, values = np.array(cats_int64s[::-1], np.int64), np.append(columns[::-1], -1)
    column = _looked_up(spelling, whole, keys, values)
    if not zeros:
        is_known = op("GreaterOrEqual", column, spelling.number(0, column))
        column = guarded(spelling, column, is_known, "a value is none of its categories")
    is_own = op("Equal", op("Unsqueeze", column, spelling.sizes([-1])), new_constant(columns))
    return op("Cast", is_own, to=FLOAT)


def _listed(role: str, attributes: dict[str, Any]) -> Array | None:
    for suffix, dtype in _LISTS.items():
        if (given := attributes.get(f"{role}_{suffix}")) is not None:
            return np.asarray(given, dtype).ravel()
    return None


@expands(
    ML,
    "LabelEncoder",
    also=[f"{role}_{kind}" for role in ("keys", "values") for kind in _LISTS] + ["default_string"],
)
def encode(
    spelling: Spelling,
    data: ir.Value,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: ir.TensorProtocol | None = None,
    **tables: Any,
) -> ir.Value:
    keys, values = _listed("keys", tables), _listed("values", tables)
    if keys is None or values is None or {keys.dtype.kind, values.dtype.kind} - {"i", "f"}:
        raise spelling.unsupported("strings")
    spelling.require(keys.size == values.size, "it needs as many values as keys")
    spelling.require(keys.dtype.name == nodes.dtype(data), "its keys have another type")
    usual = {"float32": default_float, "float64": -0.0}.get(values.dtype.name, default_int64)
    default = np.asarray(usual if default_tensor is None else default_tensor, values.dtype)
    spelling.require(default.size == 1, "its default is not one value")
    result = _looked_up(spelling, data, keys, np.append(values, default))
    if (for_nan := values[np.isnan(keys)]).size and _opset(spelling) >= _MATCHES_NAN:
        is_nan = spelling.operator("IsNaN", data)
        result = spelling.operator("Where", is_nan, new_constant(for_nan[0]), result)
    return result


def _opset(spelling: Spelling) -> int:
    assert spelling.node.graph is not None
    if (opset := spelling.node.graph.opset_imports.get(ML)) is None:
        raise spelling.unsupported("a key that is NaN, in a subgraph")
    return opset
