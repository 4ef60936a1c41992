"""Rotary embedding, spelled as the pass that gives it a kernel expects."""

from typing import NamedTuple

import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim


class Angles(NamedTuple):
    """By batch, head, position and rotated channel. They may broadcast."""

    cosines: ir.Value
    sines: ir.Value
    are_interleaved: bool  # Whether neighbours turn together, and not the two halves.


def angles_at(
    r: Spelling, positions: ir.Value, cosines: ir.Value, sines: ir.Value, interleaved: bool
) -> Angles:
    """`positions` are by batch and token. The tables have a row for each, of half the channels."""

    def rows_of(table: ir.Value) -> ir.Value:
        # Gather would count a negative position from the end.
        is_negative = r.operator("Less", positions, new_constant(0))
        outside = r.reshape(r.sizes(r.shape(table, 2)[:1]), ())
        rows = r.operator("Gather", table, r.operator("Where", is_negative, outside, positions))
        return _for_both_halves(r, rows, interleaved)

    r.require(r.shape(cosines) == r.shape(sines), "its cosines and sines differ in shape")
    key = "angles", positions, cosines, sines, interleaved
    return r.once(key, lambda: Angles(rows_of(cosines), rows_of(sines), interleaved))


def _for_both_halves(r: Spelling, rows: ir.Value, interleaved: bool) -> ir.Value:
    batch, length, half = r.shape(rows, 3)
    rows = r.reshape(rows, (batch, 1, length, half, *[1] * interleaved))
    return r.reshape(r.operator("Concat", rows, rows, axis=-1), (batch, 1, length, 2 * half))


def rotated(r: Spelling, heads: ir.Value, angles: Angles) -> ir.Value:
    """`heads` are by batch, head, position and channel. Channels past the angles stay."""
    (*outer, depth), turned = r.shape(heads, 4), r.shape(angles.cosines)[-1]
    if not (isinstance(depth, int) and isinstance(turned, int)):
        raise r.unsupported("heads of an open size")
    r.require(0 < turned <= depth, "it has more angles than a head has channels")
    data = pairs = r.slice(heads, 3, 0, turned)
    if angles.are_interleaved:
        pairs = r.reshape(data, (*outer, turned // 2, 2))
    axis, size = (4, 1) if angles.are_interleaved else (3, turned // 2)
    first, second = (r.slice(pairs, axis, start, start + size) for start in (0, size))
    swapped = r.operator("Concat", r.operator("Neg", second), first, axis=axis)
    result = r.operator(
        "Add",
        r.operator("Mul", data, angles.cosines),
        r.operator("Mul", r.reshape(swapped, (*outer, turned)), angles.sines),
    )
    if turned == depth:
        return result
    return r.operator("Concat", result, r.slice(heads, 3, turned, depth), axis=3)


def counting_from(r: Spelling, firsts: ir.Value, length: Dim) -> ir.Value:
    """A row of `length` positions for each of the first ones."""
    steps = r.operator("Range", new_constant(0), r.reshape(r.sizes([length]), ()), new_constant(1))
    return r.operator("Add", r.reshape(firsts, (*r.shape(firsts, 1), 1)), steps)


def by_heads(r: Spelling, tokens: ir.Value, heads: int, depth: int) -> ir.Value:
    batch, length, width = r.shape(tokens, 3)
    r.require_equal(width, heads * depth, "its heads do not fit its channels")
    return r.transpose(r.reshape(tokens, (batch, length, heads, depth)), [0, 2, 1, 3])


@expands(MICROSOFT, "RotaryEmbedding")
def rotary_embedding(
    r: Spelling,
    data: ir.Value,
    positions: ir.Value,
    cosines: ir.Value,
    sines: ir.Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # ONNX Runtime ignores it.
) -> ir.Value:
    shape, half = r.shape(data, 3, 4), r.shape(cosines, 2)[1]
    width, heads = shape[-1], data
    if not (isinstance(width, int) and isinstance(half, int)):
        raise r.unsupported("heads of an open size")
    if len(shape) == 3:
        r.require(half > 0 and (num_heads > 0 or not rotary_embedding_dim), "it has no num_heads")
        depth = width // num_heads if rotary_embedding_dim else 2 * half
        heads = by_heads(r, data, width // max(depth, 1), depth)
    batch, _, length, depth_of_heads = nodes.shape(heads)
    turned = rotary_embedding_dim or depth_of_heads
    r.require(2 * half in (turned, depth_of_heads), "its tables do not fit its heads")
    if r.shape(positions, 0, 1, 2) in ((), (1,)):
        first = r.reshape(positions, [1])
        positions = r.once(
            ("positions", positions, length), lambda: counting_from(r, first, length)
        )
    else:
        for own, wanted in zip(r.shape(positions, 2), (batch, length), strict=True):
            r.require_equal(own, wanted, "it does not have a position for each token")
        positions = r.reshape(positions, (batch, length))
    cosines, sines = (r.slice(each, 1, 0, turned // 2) for each in (cosines, sines))
    result = rotated(r, heads, angles_at(r, positions, cosines, sines, bool(interleaved)))
    return result if len(shape) == 4 else r.reshape(r.transpose(result, [0, 2, 1, 3]), shape)


def _has_fixed_heads(node: ir.Node) -> bool:
    """If not, ONNX's function takes its place."""
    given = nodes.operands(node)
    is_sized = all(map(nodes.has_elements, given)) and nodes.schema_of(node) is not None
    return is_sized and dims.is_fixed(*(n for each in given[:3] for n in nodes.shape(each)[-1:]))


@expands("", "RotaryEmbedding", when=_has_fixed_heads)
def standard_rotary_embedding(
    r: Spelling,
    data: ir.Value,
    cosines: ir.Value,
    sines: ir.Value,
    positions: ir.Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> ir.Value:
    shape, heads = r.shape(data, 3, 4), data
    if len(shape) == 3:
        r.require(num_heads > 0, "it has no num_heads")
        heads = by_heads(r, data, num_heads, dims.typical(shape[2]) // num_heads)
    turned = rotary_embedding_dim or nodes.shape(heads)[3]

    def rows_of(table: ir.Value) -> ir.Value:
        r.require(2 * r.shape(table, 2, 3)[-1] == turned, "its tables do not fit its heads")
        rows = table if positions is None else r.operator("Gather", table, positions)
        return _for_both_halves(r, rows, bool(interleaved))

    key = "standard angles", positions, cosines, sines, interleaved, turned
    angles = r.once(key, lambda: Angles(rows_of(cosines), rows_of(sines), bool(interleaved)))
    result = rotated(r, heads, angles)
    return r.reshape(result if len(shape) == 4 else r.transpose(result, [0, 2, 1, 3]), shape)
