"""Matrix products, Einsum and determinants."""

import math

from tunery_compiler.operators import reductions
from tunery_compiler.operators.equations import Label, read_equation
from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor


@converts("MatMul")
def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    b.require(left.rank > 0 and right.rank > 0, "an operand is a single number")
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    batch = b.broadcast(left.shape[:-2], right.shape[:-2])
    b.require(left.shape[-1] == right.shape[-2:][0], "the inner sizes differ")

    def term(index: Index, inner: Index) -> Value:
        outer, own = index[: len(batch)], index[len(batch) :]
        row, column = own[: len(rows)], own[len(rows) :]
        return left.at((*outer, *row, *inner)) * right.at((*outer, *inner, *column))

    return b.reduce(SUM, (*batch, *rows, *columns), left.shape[-1:], left.dtype, term)


def swapped(matrices: Tensor) -> Tensor:
    rank = matrices.rank
    return matrices.transpose([*range(rank - 2), rank - 1, rank - 2] if rank > 1 else range(rank))


@converts("Gemm")
def gemm(
    b: Builder,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(value: Value, factor: float) -> Value:
        is_exact = s.is_float(left.dtype) or factor == 1
        return value * factor if is_exact else s.cast(s.cast(value, "float64") * factor, left.dtype)

    product = matmul(b, swapped(left) if transA else left, swapped(right) if transB else right)
    if bias is None or beta == 0:
        return b.map(lambda x: scaled(x, alpha), product)
    return b.map(lambda x, y: scaled(x, alpha) + scaled(y, beta), product, bias)


@converts("Einsum")
def einsum(b: Builder, *operands: Tensor, equation: str) -> Tensor:
    found = read_equation(equation, [each.rank for each in operands])
    b.require(found is not None, f"{equation!r} does not fit its operands")
    assert found is not None
    labels, kept = found
    sizes: dict[Label, Size] = {}
    for own, operand in zip(labels, operands, strict=True):
        for label, size in zip(own, operand.shape, strict=True):
            (sizes[label],) = b.broadcast([sizes.get(label, 1)], [size])
    summed = [label for label in sizes if label not in kept]

    def term(outer: Index, inner: Index) -> Value:
        at = dict(zip([*kept, *summed], [*outer, *inner], strict=True))
        pairs = zip(labels, operands, strict=True)
        return math.prod(operand.at(tuple(at[label] for label in own)) for own, operand in pairs)

    shape, extents = ([sizes[label] for label in group] for group in (kept, summed))
    if len(operands) == 1:
        return reductions.summed(b, shape, extents, operands[0].dtype, term)
    return b.reduce(SUM, shape, extents, operands[0].dtype, term)


@converts("Det")
def determinant(b: Builder, data: Tensor) -> Tensor:
    """By elimination, with the largest element of each column as its pivot."""
    *batch, size, columns = data.shape
    b.require(size == columns, "the matrices are not square")
    result, work = b.empty(batch, data.dtype), b.empty((size, size), data.dtype)
    with b.serial() as code, code.each(batch) as matrix:
        code.fill(work, lambda index: data[(*matrix, *index)])
        product = code.variable(s.cast(1, data.dtype))
        with code.loop(size) as step:
            best = code.variable(step)
            with code.loop(size - step) as below:
                is_larger = s.absolute(work[step + below, step]) > s.absolute(
                    work[best.get(), step]
                )
                best.set(s.where(is_larger, step + below, best.get()))
            with code.loop(size) as column:
                displaced = code.let(work[step, column])
                code.store(work, (step, column), work[best.get(), column])
                code.store(work, (best.get(), column), displaced)
            pivot = code.let(work[step, step])
            product.set(product.get() * s.where(best.get() == step, pivot, -pivot))
            with code.when(pivot != 0), code.loop(size - step - 1) as below:
                row = step + 1 + below
                factor = code.let(work[row, step] / pivot)
                with code.loop(size) as column:
                    code.store(work, (row, column), work[row, column] - factor * work[step, column])
        code.store(result, matrix, product.get())
    return result
