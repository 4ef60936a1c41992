"""Operators that scale, fill in, pick or join features."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from tunery_compiler.frontend.expansions.classical.values import (
    DOUBLE,
    FLOAT,
    INT64,
    as_rows,
    converted,
    guarded,
    with_features,
)
from tunery_compiler.frontend.expansions.registry import ML, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims


def _by_feature(spelling: Spelling, data: ir.Value, count: int) -> ir.Value:
    """As rows that a list of `count` settings fits. The second axis says how long they are."""
    shape = spelling.shape(data)
    spelling.require(shape, "its input has no axis")
    if count == 1:
        return data
    features, *others = (shape[1], shape[0], *shape[2:]) if shape[1:] else shape
    return with_features(spelling, spelling.reshape(data, (dims.product(others), features)), count)


@expands(ML, "Scaler")
def scale_(
    spelling: Spelling, data: ir.Value, offset: Sequence[float], scale: Sequence[float]
) -> ir.Value:
    spelling.require(len(offset) == len(scale) > 0, "it needs as many offsets as scales")
    rows = _by_feature(spelling, data, len(scale))
    rows = converted(spelling, rows, DOUBLE if data.dtype == DOUBLE else FLOAT)
    centred = spelling.operator("Sub", rows, spelling.number(offset, rows))
    scaled = spelling.operator("Mul", centred, spelling.number(scale, rows))
    return spelling.reshape(converted(spelling, scaled), nodes.shape(data))


@expands(ML, "Imputer")
def impute(
    spelling: Spelling,
    data: ir.Value,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> ir.Value:
    """ONNX Runtime uses the first value for all features, unless there is one for each."""
    op, is_float = spelling.operator, data.dtype in (FLOAT, DOUBLE)
    fillers = imputed_value_floats if is_float else imputed_value_int64s
    missing = replaced_value_float if is_float else replaced_value_int64
    spelling.require(fillers, "it has no values of its input's type")
    features = spelling.shape(data)[:2][-1:]
    if dims.is_fixed(*features) and features != (len(fillers),):
        fillers = fillers[:1]
    rows = _by_feature(spelling, data, len(fillers))
    is_missing = (
        op("IsNaN", rows)
        if math.isnan(missing)
        else op("Equal", rows, spelling.number(missing, rows))
    )
    filled = op("Where", is_missing, spelling.number(fillers, rows), rows)
    return spelling.reshape(filled, nodes.shape(data))


@expands(ML, "Binarizer")
def binarise(spelling: Spelling, data: ir.Value, threshold: float = 0.0) -> ir.Value:
    wide = converted(spelling, data, FLOAT if data.dtype == FLOAT else DOUBLE)
    is_above = spelling.operator("Greater", wide, spelling.number(threshold, wide))
    return spelling.operator("Cast", is_above, to=data.dtype)


@expands(ML, "Normalizer")
def normalise(spelling: Spelling, data: ir.Value, norm: str = "MAX") -> ir.Value:
    """A row whose norm is 0 stays as it is. MAX is that of the numbers, not of their sizes."""
    spelling.require(norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r}")
    op, rows = spelling.operator, as_rows(spelling, data)
    if norm == "MAX":
        numbers = op("Where", op("IsNaN", rows), spelling.number(-math.inf, rows), rows)
        size = op("ReduceMax", numbers, axes=[1])
    else:
        size = op(f"Reduce{norm}", rows, axes=[1])
    zero, one = (spelling.number(number, rows) for number in (0, 1))
    divisor = op("Where", op("Equal", size, zero), one, size)
    return spelling.reshape(op("Div", rows, divisor), nodes.shape(data))


@expands(ML, "ArrayFeatureExtractor")
def extract(spelling: Spelling, data: ir.Value, indices: ir.Value) -> ir.Value:
    """Along the last axis."""
    op, shape = spelling.operator, spelling.shape(data)
    spelling.require(shape and indices.dtype == INT64, "it needs a list, and indices of int64")
    row = spelling.reshape(data, (1, *shape)) if len(shape) == 1 else data
    # Gather checks the indices, but would count a negative one from the end.
    flat = op("Squeeze", op("Flatten", indices, axis=0), spelling.sizes([0]))
    is_counted = op("GreaterOrEqual", flat, spelling.number(0, flat))
    return op("Gather", guarded(spelling, row, is_counted, "an index is negative"), flat, axis=-1)


@expands(ML, "FeatureVectorizer")
def join(spelling: Spelling, *inputs: ir.Value, inputdimensions: Sequence[int]) -> ir.Value:
    """Each input is cut to its number of features, or filled up with zeros."""
    fits = len(inputs) == len(inputdimensions) and min(inputdimensions, default=-1) >= 0
    spelling.require(fits, "each input needs its number of features")
    parts = []
    for value, wanted in zip(inputs, inputdimensions, strict=True):
        shape = spelling.shape(value)
        count, features = (
            (shape[0], dims.product(shape[1:])) if shape[1:] else (1, dims.product(shape))
        )
        rows = spelling.reshape(converted(spelling, value), (count, features))
        if features != wanted:
            rows = spelling.operator("Pad", rows, spelling.sizes([0, 0, 0, wanted - features]))
        parts.append(rows)
    return spelling.operator("Concat", *parts, axis=1)
