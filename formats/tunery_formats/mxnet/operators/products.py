"""Matrix products, and those that attention is made of."""

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, Unsupported, expect_rank, expect_shape
from tunery_formats.mxnet.operators.elementwise import over_root
from tunery_formats.mxnet.operators.registry import operator
from tunery_formats.mxnet.sizes import Size


@operator("dot")
def dot(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Sums over the last axis of `a` and the first of `b`."""
    a = a.move_axis(0, -1) if call.flag("transpose_a") else a
    b = b.move_axis(-1, 0) if call.flag("transpose_b") else b
    product = a.reshape(-1, a.shape[-1]).apply("MatMul", b.reshape(b.shape[0], -1))
    return product.reshape(*a.shape[:-1], *b.shape[1:])


@operator("batch_dot", "_linalg_gemm2")
def batch_dot(call: Call, a: Tensor, b: Tensor) -> Tensor:
    a = a.move_axis(-1, -2) if call.flag("transpose_a") else a
    b = b.move_axis(-1, -2) if call.flag("transpose_b") else b
    if a.axis(call.integer("axis", -2)) != a.rank - 2:
        raise Unsupported(f"axis={call.integer('axis')}")
    expect_shape(b, "second matrices", *a.shape[:-2], a.shape[-1], b.shape[-1])
    product, factor = a.apply("MatMul", b), call.number("alpha", 1.0)
    return product if factor == 1 else product * factor


def _projections(call: Call, packed: Tensor, count: int) -> list[Tensor]:
    """From (length, batch, heads * count * depth), `count` times (batch * heads, length, depth)."""
    expect_rank(packed, 3)
    length, batch, _ = packed.shape
    parts = packed.reshape(length, batch * call.integer("heads"), count, -1)
    return [parts.slice(2, n, n + 1).squeeze(2).transpose(1, 0, 2) for n in range(count)]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    expect_shape(keys, "keys", queries.shape[0], keys.shape[1], queries.shape[2])
    return over_root(queries.apply("MatMul", keys.transpose(0, 2, 1)), queries.shape[-1])


def _weighed(weights: Tensor, values: Tensor, batch: Size) -> Tensor:
    expect_shape(weights, "attention", values.shape[0], weights.shape[1], values.shape[1])
    return weights.apply("MatMul", values).transpose(1, 0, 2).reshape(weights.shape[1], batch, -1)


@operator("_contrib_interleaved_matmul_selfatt_qk")
def self_attention_scores(call: Call, packed: Tensor) -> Tensor:
    queries, keys, _ = _projections(call, packed, 3)
    return _scores(queries, keys)


@operator("_contrib_interleaved_matmul_selfatt_valatt")
def self_attention_values(call: Call, packed: Tensor, weights: Tensor) -> Tensor:
    return _weighed(weights, _projections(call, packed, 3)[2], packed.shape[1])


@operator("_contrib_interleaved_matmul_encdec_qk")
def cross_attention_scores(call: Call, queries: Tensor, packed: Tensor) -> Tensor:
    return _scores(_projections(call, queries, 1)[0], _projections(call, packed, 2)[0])


@operator("_contrib_interleaved_matmul_encdec_valatt")
def cross_attention_values(call: Call, packed: Tensor, weights: Tensor) -> Tensor:
    return _weighed(weights, _projections(call, packed, 2)[1], packed.shape[1])
