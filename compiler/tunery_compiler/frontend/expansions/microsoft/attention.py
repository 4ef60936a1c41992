"""Attention, QAttention and MultiHeadAttention, in the nodes that become an attention kernel.

The kernel reads through slices, reshapes and transposes, so those copy nothing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tunery_compiler.frontend.expansions.microsoft.integer_products import integer_product
from tunery_compiler.frontend.expansions.microsoft.masks import Masking
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.frontend.expansions.retired import scaled
from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim

_SETTINGS = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_ONLY_ON_GPUS = ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim")

Results = tuple[ir.Value | None, ...]


@dataclass(frozen=True)
class _Heads:
    """Its tensors are [batch, heads, length, depth]."""

    spelling: Spelling
    num_heads: int = 0
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = -10_000.0

    def __post_init__(self) -> None:
        self.spelling.require(self.num_heads > 0, "num_heads must be positive")

    def depth_of(self, width: Dim) -> int:
        if not isinstance(width, int):
            raise self.spelling.unsupported("a hidden size that is open")
        self.spelling.require(width % self.num_heads == 0, "num_heads must divide a hidden size")
        return width // self.num_heads

    def apart(self, value: ir.Value) -> ir.Value:
        """From [batch, length, heads * depth]."""
        batch, length, width = self.spelling.shape(value, 3)
        parted = self.spelling.reshape(value, (batch, length, self.num_heads, self.depth_of(width)))
        return self.spelling.transpose(parted, (0, 2, 1, 3))

    def conformed(self, value: ir.Value, *shape: Dim | None) -> ir.Value:
        """With the same names for sizes that must be equal. None is any size."""
        own = self.spelling.shape(value, len(shape))
        wanted = [n if size is None else size for n, size in zip(own, shape, strict=True)]
        for size, other in zip(own, wanted, strict=True):
            self.spelling.require_equal(size, other, "the sizes of its inputs do not agree")
        return self.spelling.reshape(value, wanted)

    def attend(
        self,
        queries: ir.Value,
        keys: ir.Value,
        values: ir.Value,
        past: Dim,
        mask: ir.Value | None,
        bias: ir.Value | None,
    ) -> tuple[ir.Value, ir.Value]:
        """The result, with its heads joined, and the scores."""
        spelling = self.spelling
        batch, heads, length, depth = nodes.shape(queries)
        keys = self.conformed(keys, batch, heads, None, depth)
        total = nodes.shape(keys)[2]
        values = self.conformed(values, batch, heads, total, None)
        earlier = past if self.unidirectional == 1 and length != 1 else None
        bias = bias and self.conformed(bias, None, None, length, total)
        masking = Masking(
            batch, length, total, queries.dtype, mask, self.mask_filter_value, earlier, bias
        )
        addend = masking.addend(spelling, queries)
        scores = spelling.operator("MatMul", queries, spelling.transpose(keys, (0, 1, 3, 2)))
        scores = scaled(spelling, scores, self.scale or 1 / math.sqrt(dims.typical(depth) or 1))
        if addend:
            scores = spelling.operator("Add", scores, addend)
        result = spelling.operator("MatMul", spelling.operator("Softmax", scores), values)
        joined = (batch, length, heads * nodes.shape(values)[3])
        return spelling.reshape(spelling.transpose(result, (0, 2, 1, 3)), joined), scores


@expands(MICROSOFT, "Attention", also=(*_SETTINGS, *_ONLY_ON_GPUS))
def attention(
    spelling: Spelling,
    data: ir.Value,
    weights: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    past: ir.Value | None = None,
    attention_bias: ir.Value | None = None,
    past_length: ir.Value | None = None,  # Only of a buffer that is shared.
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> Results:
    projected = spelling.operator("MatMul", data, weights)
    if bias:
        projected = spelling.operator("Add", projected, bias)
    return _self_attention(
        spelling, projected, mask, past, attention_bias, qkv_hidden_sizes, settings
    )


@expands(MICROSOFT, "QAttention", also=(*_SETTINGS, *_ONLY_ON_GPUS))
def quantised_attention(
    spelling: Spelling,
    data: ir.Value,
    weights: ir.Value,
    bias: ir.Value,
    data_scale: ir.Value,
    weights_scale: ir.Value,
    mask: ir.Value | None = None,
    data_zero: ir.Value | None = None,
    weights_zero: ir.Value | None = None,
    past: ir.Value | None = None,
    **settings: Any,
) -> Results:
    projected = integer_product(
        spelling, data, weights, data_scale, weights_scale, data_zero, weights_zero, bias
    )
    return _self_attention(spelling, projected, mask, past, None, (), settings)


def _self_attention(
    spelling: Spelling,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None,
    widths: Sequence[int],
    settings: dict[str, Any],
) -> Results:
    """`projected` has each position's queries, keys and values side by side."""
    do_rotary, shares_buffer, _ = (settings.pop(name, 0) for name in _ONLY_ON_GPUS)
    if do_rotary or shares_buffer:
        raise spelling.unsupported(_ONLY_ON_GPUS[not do_rotary])
    heads, (batch, length, width) = _Heads(spelling, **settings), spelling.shape(projected, 3)
    ends = list(itertools.accumulate(widths or [dims.typical(width) // 3] * 3, initial=0))
    spelling.require(ends[3:] == [width], "the weights do not hold queries, keys and values")
    queries, keys, values = (
        heads.apart(spelling.slice(projected, 2, *span)) for span in itertools.pairwise(ends)
    )
    if mask and spelling.shape(mask)[1:] == (1,):  # One number for all keys hides none of them.
        mask = None
    present = None
    earlier: Dim = 0
    if past or spelling.wants(1):
        spelling.require(keys.shape == values.shape, "a cache needs keys and values of one size")
        depth = nodes.shape(keys)[3]
        both = spelling.slice(projected, 2, ends[1], width)
        both = spelling.reshape(both, (batch, length, 2, heads.num_heads, depth))
        present = spelling.transpose(both, (2, 0, 3, 1, 4))
    if past and present:
        past = heads.conformed(past, 2, batch, heads.num_heads, None, depth)
        present, earlier = spelling.operator("Concat", past, present, axis=3), nodes.shape(past)[3]
        keys, values = (_part(spelling, present, 0, n) for n in range(2))
    return heads.attend(queries, keys, values, earlier, mask, bias)[0], present


@expands(MICROSOFT, "MultiHeadAttention", also=_SETTINGS)
def multi_head_attention(
    spelling: Spelling,
    queries: ir.Value,
    keys: ir.Value | None = None,
    values: ir.Value | None = None,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    attention_bias: ir.Value | None = None,
    past_keys: ir.Value | None = None,
    past_values: ir.Value | None = None,
    past_length: ir.Value | None = None,
    beams: ir.Value | None = None,
    **settings: Any,
) -> Results:
    if past_length or beams:
        raise spelling.unsupported("a cache that is updated in place")
    heads = _Heads(spelling, **settings)
    queries, keys, values = _inputs_by_head(heads, _unpacked(spelling, queries, keys, values), bias)
    spelling.require(bool(past_keys) == bool(past_values), "a cache needs keys and values")
    earlier: Dim = 0
    if past_keys and past_values:
        batch, earlier = nodes.shape(queries)[0], spelling.shape(past_keys, 4)[2]
        length = nodes.shape(keys)[2]

        def extended(past: ir.Value, new: ir.Value) -> ir.Value:
            new = heads.conformed(new, batch, heads.num_heads, length, None)
            past = heads.conformed(past, batch, heads.num_heads, earlier, nodes.shape(new)[3])
            return spelling.operator("Concat", past, new, axis=2)

        keys, values = extended(past_keys, keys), extended(past_values, values)
    result, scores = heads.attend(queries, keys, values, earlier, mask, attention_bias)
    return result, keys, values, scores


def _unpacked(spelling: Spelling, *inputs: ir.Value | None) -> list[ir.Value]:
    """An input of five axes is [batch, length, heads, parts, depth]."""
    found = []
    for value in filter(None, inputs):
        if len(spelling.shape(value)) != 5:
            found.append(value)
            continue
        batch, length, heads, parts, depth = nodes.shape(value)
        each = (_part(spelling, value, 3, n) for n in range(dims.typical(parts)))
        found += (spelling.reshape(part, (batch, length, heads * depth)) for part in each)
    spelling.require(len(found) == 3, "it needs queries, keys and values")
    return found


def _inputs_by_head(heads: _Heads, inputs: list[ir.Value], bias: ir.Value | None) -> list[ir.Value]:
    """Keys and values that come with their heads apart have had their bias."""
    spelling, found, start = heads.spelling, list[ir.Value](), 0
    for value in inputs:
        if found and len(spelling.shape(value)) == 4:
            found.append(value)
            continue
        if bias:
            width = heads.num_heads * heads.depth_of(spelling.shape(value, 3)[2])
            is_enough = dims.is_at_most(start + width, *spelling.shape(bias, 1))
            spelling.require(is_enough, "the bias is too short")
            value = spelling.operator("Add", value, spelling.slice(bias, 0, start, start + width))
            start += width
        found.append(heads.apart(value))
    return found


def _part(spelling: Spelling, value: ir.Value, axis: int, index: int) -> ir.Value:
    shape = [size for n, size in enumerate(nodes.shape(value)) if n != axis]
    return spelling.reshape(spelling.slice(value, axis, index, index + 1), shape)
