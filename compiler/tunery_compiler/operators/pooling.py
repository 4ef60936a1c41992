"""Pooling of any rank and type, for what no template takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tunery_compiler.operators.convolution import SLIDING
from tunery_compiler.operators.indexing import scattered
from tunery_compiler.operators.reductions import is_match, mean, reduced, sum_of, summed
from tunery_compiler.operators.registry import converts
from tunery_compiler.operators.windows import Sliding, Windows
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import MAXIMUM, MINIMUM, SUM, Combiner
from tunery_compiler.tensors.scalars import Index, Value
from tunery_compiler.tensors.tensor import Tensor

_POOLING = (*SLIDING, "ceil_mode")


def _pooled(
    b: Builder,
    combiner: Combiner,
    data: Tensor,
    windows: Windows,
    term: Callable[[Index, Index], Value] | None = None,
    dtype: str = "",
) -> Tensor:
    """`term` takes an index of the result and one of `data`. By default it reads `data`."""
    dtype = dtype or data.dtype

    def inside_only(index: Index, tap: Index) -> Value:
        place = windows.place(index[2:], tap)
        source = (*index[:2], *place)
        value = s.cast(term(index, source) if term else data[source], dtype)
        return s.guarded(windows.is_inside(place), value, s.cast(combiner.start(dtype), dtype))

    shape = (*data.shape[:2], *windows.counts)
    if combiner is SUM:
        return summed(b, shape, windows.taps, dtype, inside_only)
    return b.reduce(combiner, shape, windows.taps, dtype, inside_only)


@converts("MaxPool", also=_POOLING)
def max_pool(
    b: Builder, data: Tensor, kernel_shape: Sequence[int], storage_order: int = 0, **sliding: Any
) -> tuple[Tensor, Tensor]:
    data.share()
    sizes = data.shape[2:]
    windows = Sliding(**sliding).over(b, sizes, kernel_shape)
    peaks = _pooled(b, MAXIMUM, data, windows)

    def candidate(index: Index, source: Index) -> Value:
        return s.where(is_match(data[source], peaks[index]), s.flat(source, data.shape), data.size)

    def by_columns(position: Value) -> Value:
        index = s.unflat(position, data.shape)
        return s.flat((*index[:2], *index[:1:-1]), (*data.shape[:2], *sizes[::-1]))

    positions = _pooled(b, MINIMUM, data, windows, candidate, "int64")
    return peaks, b.map(by_columns, positions) if storage_order else positions


@converts("AveragePool", also=_POOLING)
def average_pool(
    b: Builder,
    data: Tensor,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    **sliding: Any,
) -> Tensor:
    windows = Sliding(**sliding).over(b, data.shape[2:], kernel_shape)

    def counts(window: Index, tap: Index) -> Value:
        return windows.is_inside(windows.place(window, tap), or_padding=bool(count_include_pad))

    areas = summed(b, windows.counts, windows.taps, data.dtype, counts).stored()
    return b.map(lambda x, area: x / s.maximum(1.0, area), _pooled(b, SUM, data, windows), areas)


@converts("LpPool", also=_POOLING)
def lp_pool(
    b: Builder, data: Tensor, kernel_shape: Sequence[int], p: int = 2, **sliding: Any
) -> Tensor:
    windows = Sliding(**sliding).over(b, data.shape[2:], kernel_shape)
    powers = b.map(lambda x: s.power(s.absolute(x), p), data)
    return b.map(lambda x: s.power(x, 1 / p), _pooled(b, SUM, powers, windows))


@converts("GlobalAveragePool")
def global_average_pool(b: Builder, data: Tensor) -> Tensor:
    return mean(b, data, range(2, data.rank))


@converts("GlobalMaxPool")
def global_max_pool(b: Builder, data: Tensor) -> Tensor:
    return reduced(b, MAXIMUM, data, range(2, data.rank))


@converts("GlobalLpPool")
def global_lp_pool(b: Builder, data: Tensor, p: int = 2) -> Tensor:
    total = sum_of(b, lambda x: s.power(s.absolute(x), p), data, range(2, data.rank))
    return b.map(lambda x: s.power(x, 1 / p), total)


@converts("MaxUnpool", also=SLIDING)
def max_unpool(
    b: Builder,
    data: Tensor,
    positions: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    **sliding: Any,
) -> Tensor:
    windows = Sliding(**sliding).reversed(b, data.shape[2:], kernel_shape, None, None)
    shape = b.measured(
        output_shape.numbers() if output_shape else (*data.shape[:2], *windows.sizes)
    )
    b.require_shape(positions.shape, data.shape, "the indices")
    zeros = b.compute([math.prod(shape)], data.dtype, lambda _: 0)
    b.require_within(positions, 0, zeros.size, "an index")
    return scattered(b, zeros, data, lambda index: (positions[index],)).reshape(shape)
