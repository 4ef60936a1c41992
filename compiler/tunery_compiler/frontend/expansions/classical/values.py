"""The inputs and attributes that these operators have in common."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.registry import Spelling
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.operators.guards import GUARD

FLOAT, DOUBLE, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
_NUMBERS = (FLOAT, DOUBLE, ir.DataType.FLOAT16, ir.DataType.INT16, ir.DataType.INT32, INT64)

Numbers = Sequence[float] | ir.TensorProtocol


def array_of(numbers: Numbers | Array, dtype: str) -> Array:
    """An attribute that is a list or a tensor."""
    return np.asarray(numbers, dtype).ravel()


def converted(spelling: Spelling, value: ir.Value, dtype: ir.DataType = FLOAT) -> ir.Value:
    if value.dtype not in _NUMBERS:
        raise spelling.unsupported(f"an input of type {value.dtype}".lower())
    return value if value.dtype == dtype else spelling.operator("Cast", value, to=dtype)


def as_rows(spelling: Spelling, value: ir.Value, dtype: ir.DataType = FLOAT) -> ir.Value:
    """A list is one row."""
    shape = spelling.shape(value, 1, 2)
    return spelling.reshape(converted(spelling, value, dtype), (1, *shape)[-2:])


def matrix_of(spelling: Spelling, numbers: Numbers, rows: int, what: str) -> Array:
    values = array_of(numbers, "float32")
    fits = rows > 0 and values.size and values.size % rows == 0
    spelling.require(fits, f"its {values.size} {what} do not make {rows} rows")
    return values.reshape(rows, -1)


def with_features(spelling: Spelling, rows: ir.Value, count: int) -> ir.Value:
    spelling.require_equal(nodes.shape(rows)[1], count, f"a row must have {count} features")
    return spelling.reshape(rows, (nodes.shape(rows)[0], count))


def affine(
    spelling: Spelling, rows: ir.Value, weights: Array, offsets: Numbers | Array
) -> ir.Value:
    """`weights` have a row for each result."""
    rows = with_features(spelling, rows, weights.shape[1])
    product = spelling.operator("MatMul", rows, new_constant(np.ascontiguousarray(weights.T)))
    return spelling.operator("Add", product, new_constant(array_of(offsets, "float32")))


def guarded(spelling: Spelling, value: ir.Value, holds: ir.Value, problem: str) -> ir.Value:
    """`value`, in a run in which all of `holds` is true. Any other is refused."""
    if (known := nodes.constant(holds)) is not None:
        spelling.require(known.all(), problem)
        return value
    operator = spelling.node.op_type
    return spelling.own(
        GUARD, [value, holds], spelling.shape(value), operator=operator, problem=problem
    )
