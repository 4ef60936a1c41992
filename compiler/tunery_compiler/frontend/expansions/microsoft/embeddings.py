"""The first layer of a BERT: a normalised sum of embeddings, and the length of each text."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.microsoft.masks import positions
from tunery_compiler.frontend.expansions.microsoft.normalisation import BERT_EPSILON, normalised
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_at_most
from tunery_compiler.graph.rewrite import new_constant

_QUANTISED_INPUTS = 5  # The three tables, the gain and the shift.


@expands(MICROSOFT, "EmbedLayerNormalization")
def embed(
    spelling: Spelling,
    tokens: ir.Value,
    segments: ir.Value | None,
    token_table: ir.Value,
    position_table: ir.Value,
    segment_table: ir.Value | None,
    gain: ir.Value,
    shift: ir.Value,
    mask: ir.Value | None = None,
    places: ir.Value | None = None,
    epsilon: float = BERT_EPSILON,
    mask_index_type: int = 1,  # Only GPUs heed it.
) -> tuple[ir.Value, ...]:
    spelling.require(bool(segments) == bool(segment_table), "segments need ids and a table")
    batch, length = spelling.shape(tokens, 2)

    def like_tokens(value: ir.Value) -> ir.Value:
        for own, wanted in zip(spelling.shape(value, 2), (batch, length), strict=True):
            spelling.require_equal(own, wanted, "its ids and its mask differ in their shapes")
        return spelling.reshape(value, (batch, length))

    if places is None:
        most = spelling.shape(position_table, 2)[0]
        require_at_most(spelling.node, length, most, f"it has only {most} positions")
        places = positions(spelling, length)
    total = spelling.operator("Gather", token_table, tokens)
    shape = spelling.shape(total, 3)
    for table, ids in (position_table, places), (segment_table, segments and like_tokens(segments)):
        if table:
            rows = spelling.operator("Gather", table, ids)
            total = spelling.reshape(spelling.operator("Add", total, rows), shape)
    lengths = spelling.broadcast(new_constant(np.zeros(1, np.int32)), (batch,))
    if mask:
        is_kept = spelling.operator("Equal", like_tokens(mask), spelling.number(1, mask))
        ones = spelling.operator("Cast", is_kept, to=ir.DataType.INT32)
        lengths = spelling.operator("ReduceSum", ones, new_constant([1]), keepdims=0)
    return normalised(spelling, total, gain, shift, epsilon), lengths, total


@expands(MICROSOFT, "QEmbedLayerNormalization")
def embed_quantised(
    spelling: Spelling,
    tokens: ir.Value,
    segments: ir.Value | None,
    *inputs: ir.Value | None,
    epsilon: float = BERT_EPSILON,
) -> tuple[ir.Value, ...]:
    """A later pass finds the tables' bytes again, and stores those."""
    count = _QUANTISED_INPUTS
    spelling.require(len(inputs) == 3 * count + 1, "it needs all scales and zero points")
    stored, mask, scales, zeros = (
        inputs[:count],
        inputs[count],
        inputs[count + 1 :],
        inputs[-count:],
    )
    token_table, position_table, segment_table, gain, shift = (
        data and spelling.operator("DequantizeLinear", data, scale, zero)
        for data, scale, zero in zip(stored, scales, zeros, strict=False)
    )
    if not (token_table and position_table and gain and shift):
        raise nodes.invalid(
            spelling.node, "its inputs", "a table, the gain or the shift is missing"
        )
    tables = token_table, position_table, segment_table
    return embed(spelling, tokens, segments, *tables, gain, shift, mask, epsilon=epsilon)
