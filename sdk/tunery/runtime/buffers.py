"""Copies of a call's inputs, in the aligned and compact memory that kernels need."""

from typing import Any

import numpy as np

from tunery.arrays import Array, aligned_empty, is_aligned
from tunery.documents import InputTensor
from tunery.runtime import native


class FixedBuffer:
    def __init__(self, spec: InputTensor, memory: native.Memory) -> None:
        self._memory, self._values = memory, aligned_empty(spec.typical_shape, spec.dtype)
        self._tensor = native.as_tensor(self._values)
        self._placed = memory.place(self._tensor)

    def holding(self, array: Array) -> Any:
        np.copyto(self._values, array)
        self._memory.refresh(self._placed, self._tensor)
        return self._placed


class GrowingBuffer:
    """For an input with open sizes. Only the pages that a call has filled take memory."""

    def __init__(self, spec: InputTensor) -> None:
        self._values = aligned_empty([1], spec.dtype)

    def holding(self, array: Array) -> Any:
        # As a cache from the last call is. Indices must not change after they have been checked.
        if array.dtype.kind == "f" and array.flags.carray and is_aligned(array):
            return native.as_tensor(array)
        if array.size > self._values.size:
            self._values = aligned_empty([2 * array.size], self._values.dtype.name)
        values = self._values[: array.size].reshape(array.shape)
        np.copyto(values, array)
        return native.as_tensor(values)
