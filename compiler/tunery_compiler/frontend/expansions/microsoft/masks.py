"""What ONNX Runtime's attention adds to its scores, from the many forms of its masks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import Spelling
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim

_MISFIT = "the mask does not fit the batch and the keys"


@dataclass(frozen=True)
class Masking:
    """Of scores that are [batch, heads, queries, keys]."""

    batch: Dim
    queries: Dim
    keys: Dim
    dtype: ir.DataType | None
    padding: ir.Value | None
    filler: float  # What padding adds.
    earlier: Dim | None  # If attention is causal: the keys that come before the first query's.
    bias: ir.Value | None

    def addend(self, spelling: Spelling, like: ir.Value) -> ir.Value | None:
        """Layers that mask alike share it, and so also the copy that their kernels read."""
        if self.padding is None and self.earlier is None:
            return self.bias
        number = functools.partial(spelling.number, like=like)
        return spelling.once(self, lambda: self._computed(spelling, number))

    def _computed(self, spelling: Spelling, number: Callable[[float], ir.Value]) -> ir.Value:
        result = number(0)
        if self.padding:
            is_kept = self._kept(spelling, self.padding)
            result = spelling.operator("Where", is_kept, result, number(self.filler))
        if self.earlier is not None:
            is_later = self._later(spelling, self.earlier)
            lowest = number(float(np.finfo(np.float32).min))
            result = spelling.operator("Where", is_later, lowest, result)
        return spelling.operator("Add", self.bias, result) if self.bias else result

    def _later(self, spelling: Spelling, earlier: Dim) -> ir.Value:
        places = spelling.reshape(positions(spelling, self.queries, earlier), (self.queries, 1))
        is_later = spelling.operator("Greater", positions(spelling, self.keys), places)
        if self.keys == earlier + self.queries:
            return is_later
        # The last query sees all keys, even where more of them are new than there are queries.
        last = positions(spelling, 1, earlier + self.queries - 1)
        return spelling.operator("And", is_later, spelling.operator("Less", places, last))

    def _kept(self, spelling: Spelling, mask: ir.Value) -> ir.Value:
        spelling.require(mask.dtype == ir.DataType.INT32, "the mask is not int32")
        shape = spelling.shape(mask)
        if len(shape) == 4:
            raise spelling.unsupported("a mask of four axes")
        if len(spelling.shape(mask, 1, 2, 3)) == 1:
            return self._within_bounds(spelling, mask)
        rows = [self.queries] * (len(shape) == 3)
        for own, wanted in zip(shape, (self.batch, *rows, self.keys), strict=True):
            spelling.require_equal(own, wanted, _MISFIT)
        by_head = spelling.reshape(mask, (self.batch, 1, *(rows or [1]), self.keys))
        return spelling.operator("Greater", by_head, new_constant(np.int32(0)))

    def _within_bounds(self, spelling: Spelling, bounds: ir.Value) -> ir.Value:
        """Each sequence's end, and then perhaps each one's start, or offsets that only GPUs use."""
        (size,), batch = nodes.shape(bounds), self.batch
        sizes = (batch, 2 * batch, 3 * batch + 2)
        form = next((n for n in sizes if dims.typical(n) == dims.typical(size)), batch)
        spelling.require_equal(size, form, _MISFIT)
        bounds, keys = spelling.reshape(bounds, (form,)), positions(spelling, self.keys)

        def is_before(start: Dim) -> ir.Value:
            own = spelling.slice(bounds, 0, start, start + batch)
            return spelling.operator("Less", keys, spelling.reshape(own, (batch, 1, 1, 1)))

        if form != 2 * batch:
            return is_before(0)
        return spelling.operator("And", is_before(0), spelling.operator("Not", is_before(batch)))


def positions(spelling: Spelling, count: Dim, first: Dim = 0) -> ir.Value:
    """In int32."""
    bounds = (spelling.reshape(spelling.sizes([n]), ()) for n in (first, first + count, 1))
    numbers = spelling.reshape(spelling.operator("Range", *bounds), (count,))
    return spelling.operator("Cast", numbers, to=ir.DataType.INT32)
