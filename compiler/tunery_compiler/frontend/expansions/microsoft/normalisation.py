"""Normalisations, alone or with the residual addition before them."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.frontend.expansions.retired import before_opset
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant

BERT_EPSILON = 1e-12
_LAYER_NORM_OPSET, _RMS_NORM_OPSET = 17, 23

Results = tuple[ir.Value | None, ...]


@expands(
    "",
    "LayerNormalization",
    also=("axis", "epsilon", "stash_type"),
    when=before_opset(_LAYER_NORM_OPSET),
)
def layer_norm(spelling: Spelling, *inputs: ir.Value | None, **_: float) -> Results:
    """ONNX Runtime had it before ONNX did, and writes it into files of any opset."""
    return tuple(spelling.like_old(inputs, opset=_LAYER_NORM_OPSET))


@expands("", "SimplifiedLayerNormalization")
def rms_norm(
    spelling: Spelling,
    data: ir.Value,
    gain: ir.Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Results:
    result = spelling.operator(
        "RMSNormalization", data, gain, opset=_RMS_NORM_OPSET, axis=axis, epsilon=epsilon
    )
    if not spelling.wants(1):
        return (result,)
    wide = spelling.operator("Cast", data, to=stash_type)
    return result, _inverse_root_mean_square(spelling, wide, axis, epsilon)


@expands(MICROSOFT, "SkipLayerNormalization")
def skip_layer_norm(
    spelling: Spelling,
    data: ir.Value,
    skip: ir.Value,
    gain: ir.Value,
    shift: ir.Value | None = None,
    bias: ir.Value | None = None,
    epsilon: float = BERT_EPSILON,
) -> Results:
    total = _sum(spelling, data, skip, bias)
    result = normalised(spelling, total, gain, shift, epsilon)
    if not (spelling.wants(1) or spelling.wants(2)):
        return result, None, None, total
    wide = spelling.operator("Cast", total, to=ir.DataType.FLOAT)
    mean = spelling.operator("ReduceMean", wide, axes=[-1])
    deviations = spelling.operator("Sub", wide, mean)
    return result, mean, _inverse_root_mean_square(spelling, deviations, -1, epsilon), total


@expands(MICROSOFT, "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    spelling: Spelling,
    data: ir.Value,
    skip: ir.Value,
    gain: ir.Value,
    bias: ir.Value | None = None,
    epsilon: float = BERT_EPSILON,
) -> Results:
    total = _sum(spelling, data, skip, bias)
    _require_channels(spelling, total, gain)
    result = spelling.operator(
        "RMSNormalization", total, gain, opset=_RMS_NORM_OPSET, epsilon=epsilon
    )
    if not (spelling.wants(1) or spelling.wants(2)):
        return result, None, None, total
    wide = spelling.operator("Cast", total, to=ir.DataType.FLOAT)
    factor = _inverse_root_mean_square(spelling, wide, -1, epsilon)
    return (
        result,
        spelling.broadcast(new_constant(np.float32(0)), spelling.shape(factor)),
        factor,
        total,
    )


def normalised(
    spelling: Spelling, data: ir.Value, gain: ir.Value, shift: ir.Value | None, epsilon: float
) -> ir.Value:
    """Along the last axis."""
    _require_channels(spelling, data, gain, shift)
    terms = (gain, shift) if shift else (gain,)
    return spelling.operator(
        "LayerNormalization", data, *terms, opset=_LAYER_NORM_OPSET, epsilon=epsilon
    )


def _sum(spelling: Spelling, data: ir.Value, skip: ir.Value, bias: ir.Value | None) -> ir.Value:
    """Either side may be a product's result. In this order, its epilogue takes both additions."""
    _require_channels(spelling, data, bias)
    total = spelling.operator("Add", data, skip)
    if nodes.has_shape(data):
        total = spelling.reshape(total, nodes.shape(data))
    return spelling.operator("Add", total, bias) if bias else total


def _require_channels(spelling: Spelling, data: ir.Value, *vectors: ir.Value | None) -> None:
    for vector in filter(None, vectors) if nodes.has_shape(data) else ():
        (size,), channels = spelling.shape(vector, 1), spelling.shape(data, 2, 3)[-1]
        spelling.require_equal(size, channels, "a gain or a bias is not as long as a row")


def _inverse_root_mean_square(
    spelling: Spelling, data: ir.Value, axis: int, epsilon: float
) -> ir.Value:
    rank = len(spelling.shape(data))
    squares = spelling.operator("Mul", data, data)
    mean = spelling.operator("ReduceMean", squares, axes=list(range(axis % rank, rank)))
    root = spelling.operator("Sqrt", spelling.operator("Add", mean, spelling.number(epsilon, data)))
    return spelling.operator("Reciprocal", root)
