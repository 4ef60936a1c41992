"""Operators that make a tensor from a few numbers."""

import onnx_ir as ir

from tunery_compiler.operators.axes import axis_of, from_end, replaced
from tunery_compiler.operators.registry import converts, type_named
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor


@converts("Shape")
def shape_of(b: Builder, data: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = data.shape[start:end]
    return b.compute([len(sizes)], "int64", lambda index: s.pick(sizes, index[0]))


@converts("Size")
def size_of(b: Builder, data: Tensor) -> Tensor:
    return b.compute((), "int64", lambda _: data.size)


@converts("ConstantOfShape")
def filled(b: Builder, shape: Tensor, value: ir.TensorProtocol | None = None) -> Tensor:
    filler = b.constant(0, "float32") if value is None else b.constant(value.numpy()).reshape(())
    return b.compute(shape.numbers(), filler.dtype, lambda _: filler[()])


@converts("Range")
def range_(b: Builder, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, stop, step = start.number(), limit.number(), delta.number()
    b.require(step != 0, "the step is 0")
    distance = s.cast(stop, "float64") - s.cast(first, "float64")
    if s.is_float(start.dtype):
        distance = s.cast(stop - first, "float64")  # Rounded, as other runtimes have it.
    count = s.maximum(s.whole(s.ceil(distance / s.cast(step, "float64"))), 0)
    dtype = s.dtype_of(first)
    return b.compute([count], start.dtype, lambda index: first + s.cast(index[0], dtype) * step)


@converts("EyeLike")
def eye_like(b: Builder, data: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    kind = type_named(dtype) if dtype else data.dtype
    return b.compute(data.shape, kind, lambda index: index[1] - index[0] == k)


@converts("OneHot")
def one_hot(b: Builder, indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    axis, (count,) = axis_of(b, axis, indices.rank + 1), b.fixed(s.cast(depth.number(), "int64"))
    b.require(count > 0, "the depth is not positive")
    choices = values.reshape([2])

    def element(index: Index) -> Value:
        is_on = from_end(indices[replaced(index, axis)], count) == index[axis]
        return s.where(is_on, choices[1], choices[0])

    return b.compute((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype, element)
