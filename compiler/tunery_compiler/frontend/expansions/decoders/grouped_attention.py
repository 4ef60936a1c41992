"""GroupQueryAttention: rotary embedding, the cache and attention, with fewer heads for the keys.

Each item of a batch has a length of its own. Its new tokens end there, or in a first prompt start
at 0. The cache grows by the new tokens, or is a buffer that already has room for them.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.decoders.rotary import (
    angles_at,
    by_heads,
    counting_from,
    rotated,
)
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import conditions, nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.kernels.routines.append import Append
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# They mean something only with inputs or settings that are refused.
_IDLE = ("k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon", "kv_cache_bit_width")


@dataclass(frozen=True)
class _Places:
    """Where a call's tokens lie in the cache. All layers share them."""

    room: Dim  # The length of the new cache.
    is_first: ir.Value
    lasts: ir.Value  # By batch: the last position that is no padding.
    starts: ir.Value
    positions: ir.Value  # By batch and token.


@expands(MICROSOFT, "GroupQueryAttention", also=_IDLE)
def grouped_attention(
    r: Spelling,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_keys: ir.Value | None,
    past_values: ir.Value | None,
    lasts: ir.Value,
    total: ir.Value,
    cosines: ir.Value | None = None,
    sines: ir.Value | None = None,
    given_positions: ir.Value | None = None,
    bias: ir.Value | None = None,
    sinks: ir.Value | None = None,
    *others: ir.Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    **_: float,
) -> tuple[ir.Value, ...]:
    if {k_quant_type, v_quant_type} != {"NONE"} or sliding_window_cache:
        raise r.unsupported("a cache that is quantised or slides")
    if others or qk_output or query.dtype not in _FLOATS:
        raise r.unsupported("inputs after head_sink, its scores as a result, or bfloat16")
    r.require(num_heads >= kv_num_heads > 0 == num_heads % kv_num_heads, "its heads form no groups")
    r.require(local_window_size != 0 and (causal or local_window_size < 0), "its window is wrong")
    apply, (queries, keys, values) = (
        r.operator,
        _heads(r, query, key, value, num_heads, kv_num_heads),
    )
    batch, _heads_count, length, depth = nodes.shape(queries)
    assert isinstance(depth, int)
    cached = 0 if past_keys is None else r.shape(past_keys, 4)[2]
    places = r.once(
        ("places", lasts, total, batch, length, cached),
        lambda: _places(r, lasts, total, batch, length, cached),
    )
    if do_rotary:
        r.require(cosines and sines, "it has no tables for its rotary embedding")
        assert cosines and sines
        positions = r.once(
            ("positions", places, given_positions), lambda: _positions(r, places, given_positions)
        )
        angles = angles_at(r, positions, cosines, sines, bool(rotary_interleaved))
        queries, keys = rotated(r, queries, angles), rotated(r, keys, angles)
    keys, values = (
        _appended(r, past, new, places, cached)
        for past, new in ((past_keys, keys), (past_values, values))
    )

    group, room = num_heads // kv_num_heads, places.room
    shared = (batch, kv_num_heads, 1, room, depth)
    scores = apply(
        "MatMul",
        r.reshape(queries, (batch, kv_num_heads, group, length, depth)),
        r.transpose(r.reshape(keys, shared), [0, 1, 2, 4, 3]),
    )
    scores = apply("Mul", scores, r.number(scale or 1 / math.sqrt(depth), scores))
    if softcap > 0:
        cap = r.number(softcap, scores)
        scores = apply("Mul", apply("Tanh", apply("Div", scores, cap)), cap)
    if bias is not None:
        scores = apply("Add", scores, _by_groups(r, bias, kv_num_heads, group, room))
    is_seen = r.once(
        ("seen", places, causal, local_window_size),
        lambda: _seen(r, places, bool(causal), local_window_size),
    )
    scores = apply("Where", is_seen, scores, r.number(-np.inf, scores))
    if sinks is not None or smooth_softmax == 1:  # One more score, whose weight is dropped.
        sink = (
            r.number(0, scores) if sinks is None else r.reshape(sinks, (kv_num_heads, group, 1, 1))
        )
        sink = r.broadcast(sink, (*nodes.shape(scores)[:-1], 1))
        weights = r.slice(apply("Softmax", apply("Concat", scores, sink, axis=-1)), 4, 0, room)
    else:
        weights = apply("Softmax", scores)
        if local_window_size > 0:  # The window of a padding token may hold no key.
            weights = apply("Where", apply("IsNaN", weights), r.number(0, weights), weights)
    result = r.transpose(apply("MatMul", weights, r.reshape(values, shared)), [0, 3, 1, 2, 4])
    return r.reshape(result, (batch, length, num_heads * depth)), keys, values


def _heads(
    r: Spelling,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    heads: int,
    shared: int,
) -> list[ir.Value]:
    """Queries, keys and values, by batch, head, position and channel."""
    batch, length, width = r.shape(query, 3)
    if not isinstance(width, int):
        raise r.unsupported("heads of an open size")
    if key is None or value is None:
        r.require(key is value, "it has only one of its keys and values")
        joined = by_heads(r, query, heads + 2 * shared, width // (heads + 2 * shared))
        spans = (0, heads), (heads, shared), (heads + shared, shared)
        return [r.slice(joined, 1, start, start + count) for start, count in spans]
    parts = [by_heads(r, query, heads, width // heads)]
    for tokens in (key, value):
        for own, wanted in zip(r.shape(tokens, 3), (batch, length), strict=False):
            r.require_equal(own, wanted, "it does not have a key and a value for each query")
        tokens = r.reshape(tokens, (batch, length, r.shape(tokens)[2]))
        parts.append(by_heads(r, tokens, shared, width // heads))
    return parts


def _places(
    r: Spelling, lasts: ir.Value, total: ir.Value, batch: Dim, length: Dim, cached: Dim
) -> _Places:
    apply, longest = r.operator, r.size_in(total)
    problem = (
        "the total length is neither that of the cache and the new tokens, nor within the cache"
    )
    r.require_equal((longest - cached - length) * dims.maximum(longest - cached, 0), 0, problem)
    conditions.require_at_most(r.node, length, longest, "the total length is under the tokens'")
    r.require_equal(dims.product(r.shape(lasts)), batch, "it does not have a length for each item")
    room = dims.maximum(longest, cached)
    lasts = r.reshape(apply("Cast", lasts, to=ir.DataType.INT64), [batch])
    is_first = apply("Equal", r.sizes([longest]), r.sizes([length]))
    starts = apply("Where", is_first, new_constant(0), apply("Sub", lasts, r.sizes([length - 1])))
    # The cache refuses a start of -1.
    fits = apply("Equal", lasts, apply("Min", apply("Abs", lasts), r.sizes([room - 1])))
    starts = apply("Where", fits, starts, new_constant(-1))
    return _Places(room, is_first, lasts, starts, counting_from(r, starts, length))


def _positions(r: Spelling, places: _Places, given: ir.Value | None) -> ir.Value:
    """A first prompt counts on from the first of those that are given."""
    if given is None:
        return places.positions
    shape = nodes.shape(places.positions)
    r.require_equal(r.shape(given, 2)[0], shape[0], "it does not have positions for each item")
    conditions.require_at_most(r.node, shape[1], r.shape(given)[1], "it has too few positions")
    given = r.reshape(r.slice(given, 1, 0, shape[1]), shape)
    first = functools.reduce(lambda part, axis: r.slice(part, axis, 0, 1), (0, 1), given)
    return r.operator("Where", places.is_first, r.operator("Add", first, places.positions), given)


def _appended(
    r: Spelling, past: ir.Value | None, new: ir.Value, places: _Places, cached: Dim
) -> ir.Value:
    batch, heads, _, depth = nodes.shape(new)
    shape = batch, heads, cached, depth
    if past is None:
        r.require(cached == 0, "it has only one of its two caches")
        past = r.slice(new, 2, 0, 0)
    r.require(past.dtype == new.dtype, "its cache has another type")
    for own, wanted in zip(r.shape(past, 4), shape, strict=True):
        r.require_equal(own, wanted, "its cache does not fit its keys")
    assert new.dtype is not None
    result = (batch, heads, places.room, depth), new.dtype
    return r.routine(Append(), [r.reshape(past, shape), new, places.starts], [result])[0]


def _seen(r: Spelling, places: _Places, is_causal: bool, window: int) -> ir.Value:
    """Whether each query sees each key."""
    apply, (batch, length) = r.operator, nodes.shape(places.positions)
    keys = counting_from(r, new_constant([0]), places.room)
    own = r.reshape(places.positions, (batch, 1, 1, length, 1))
    lasts = r.reshape(places.lasts, (batch, 1, 1, 1, 1))
    is_seen = apply("LessOrEqual", keys, apply("Min", own, lasts) if is_causal else lasts, opset=16)
    if window < 0:
        return is_seen
    return apply("And", is_seen, apply("Greater", keys, apply("Sub", own, new_constant(window))))


def _by_groups(r: Spelling, bias: ir.Value, shared: int, group: int, room: Dim) -> ir.Value:
    """It has a column for each key up to the total length, which a buffer may exceed."""
    batch, heads, length, keys = r.shape(bias, 4)
    r.require(heads in (1, shared * group), "its bias does not fit its heads")
    if keys != room:
        bias = r.operator("Pad", bias, r.sizes([*[0] * 7, room - keys]))
    return r.reshape(bias, (batch, *((1, 1) if heads == 1 else (shared, group)), length, room))
