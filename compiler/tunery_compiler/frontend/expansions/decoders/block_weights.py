"""MatMulNBits and GatherBlockQuantized, whose weights have a scale for each block."""

import math

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.block_tables import dequantised
from tunery_compiler.graph.blocks import Blocks
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.workloads.blocks import packed, unpacked

_IN_BYTES = 4  # The accuracy level that lets the input be rounded.
_ROUNDED_WITH_2_BITS = (32, 64, 128)  # The blocks for which ONNX Runtime makes use of that.
_NIBBLES = (ir.DataType.INT4, ir.DataType.UINT4)


def _weights(r: Spelling, value: ir.Value) -> Array:
    if (data := nodes.constant(value)) is None:
        raise r.unsupported("weights, scales or zero points that are no constants")
    return data


def _check_blocks(r: Spelling, bits: int, size: int) -> None:
    r.require(bits in (2, 4, 8), "its weights do not have 2, 4 or 8 bits")
    r.require(size >= 16 and size.bit_count() == 1, "its block size is no power of two from 16")


def _as(r: Spelling, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    return value if value.dtype == dtype else r.operator("Cast", value, to=dtype)


@expands(MICROSOFT, "MatMulNBits")
def product(
    r: Spelling,
    data: ir.Value,
    weights: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    groups: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> ir.Value:
    _check_blocks(r, bits, block_size)
    if weight_prepacked:
        raise r.unsupported("weights that are packed for a GPU")
    count = math.ceil(K / block_size)

    def by_block(value: ir.Value, *shape: int) -> Array:
        values = _weights(r, value)
        r.require(values.size == N * math.prod(shape) > 0, "a constant does not fit K and N")
        return values.reshape(N, *shape)

    r.require(weights.dtype == ir.DataType.UINT8, "its weights are not uint8")
    steps, factors = by_block(weights, count, block_size * bits // 8), by_block(scales, count)
    if zeros is None:
        offsets = np.full((N, count), 2 ** (bits - 1), np.uint8)
    elif zeros.dtype == ir.DataType.UINT8:
        offsets = unpacked(by_block(zeros, math.ceil(count * bits / 8)), bits)[:, :count]
    else:
        offsets = by_block(zeros, count).astype(np.float32)
    can_round = offsets.dtype == np.uint8 and (bits > 2 or block_size in _ROUNDED_WITH_2_BITS)
    rounds = accuracy_level == _IN_BYTES and can_round
    if groups is None:
        blocks = Blocks(steps, factors.astype(np.float32), offsets, bits, K, rounds_input=rounds)
        matrix = blocks.constant()
    else:  # Each row names its block.
        own = _weights(r, groups).ravel()[:K]
        r.require(len(own) == K and ((own >= 0) & (own < count)).all(), "g_idx names no block")
        centred = unpacked(steps, bits).reshape(N, -1)[:, :K].astype(np.float32) - offsets[:, own]
        matrix = new_constant((centred * factors[:, own].astype(np.float32)).T)
    result = r.operator("MatMul", _as(r, data, ir.DataType.FLOAT), matrix)
    if bias is not None:
        result = r.operator("Add", result, _as(r, bias, ir.DataType.FLOAT))
    return _as(r, result, data.dtype)


@expands(MICROSOFT, "GatherBlockQuantized")
def look_up(
    r: Spelling,
    table: ir.Value,
    indices: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> ir.Value:
    if table.dtype not in (ir.DataType.UINT8, *_NIBBLES):
        raise r.unsupported(f"a table of {str(table.dtype).lower()}")
    steps, factors = _weights(r, table), _weights(r, scales)
    rank, bits = steps.ndim, 4 if table.dtype in _NIBBLES else bits
    _check_blocks(r, bits, block_size)
    r.require(all(-rank <= n < rank for n in (gather_axis, quantize_axis)), "an axis is missing")
    along, across = gather_axis % rank, quantize_axis % rank
    if along in (across, rank - 1):
        raise r.unsupported("a look-up along its blocks or its last axis")
    shape = list(steps.shape)
    if table.dtype in _NIBBLES:
        shift = 8 * (table.dtype == ir.DataType.INT4)
        offsets = np.zeros(factors.shape) if zeros is None else _weights(r, zeros)
        steps, offsets = ((n.astype(np.int8) + shift).astype(np.uint8) for n in (steps, offsets))
        steps = packed(np.pad(steps, [(0, 0)] * (rank - 1) + [(0, shape[-1] % 2)]), bits)
    else:
        shape[-1] *= 8 // bits
        offsets = np.full(factors.shape, 2 ** (bits - 1), np.uint8)
        if zeros is not None:
            offsets = unpacked(_weights(r, zeros), bits)[..., : factors.shape[-1]]
    wanted = [math.ceil(n / block_size) if axis == across else n for axis, n in enumerate(shape)]
    r.require(factors.shape == offsets.shape == tuple(wanted), "its scales do not fit its table")

    # An index outside the table gives zeros.
    apply, places = r.operator, r.shape(indices)
    ends = [r.number(end, indices) for end in (-shape[along], shape[along] - 1)]
    inside = apply("Clip", indices, *ends)
    picked, factors_picked, offsets_picked = (
        apply("Gather", new_constant(each), inside, axis=along)
        for each in (steps, factors, offsets)
    )
    axis = across + (len(places) - 1) * (across > along)
    rows = dequantised(r, picked, bits, factors_picked, offsets_picked, block_size, axis, shape[-1])
    is_inside = r.reshape(apply("Equal", indices, inside), (*places, *[1] * (rank - 1 - along)))
    return _as(r, apply("Where", is_inside, rows, r.number(0, rows)), scales.dtype)
