"""A tensor that is stored only once something needs its memory."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from tunery.arrays import Array
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.instructions import VmRegister
from tunery_compiler.tensors.node_info import NodeInfo
from tunery_compiler.tensors.scalars import Index, Size, Value

Element = Callable[[Index], Value]

_HEAVIEST_FUSED = 120  # TVM's time for an expression grows much faster than its size.
LONGEST_SHAPE = 8  # Up to this length, the integers in a tensor may be another's sizes.


class Owner(Protocol):
    """What a tensor needs of the `Builder` that made it."""

    node: NodeInfo

    @property
    def scope(self) -> object: ...
    def working_on(self, node: NodeInfo) -> AbstractContextManager[None]: ...
    def reading(self, work: Sequence[Size]) -> AbstractContextManager[object]: ...
    def reads_once(self, tensor: "Tensor") -> bool: ...
    def cover(self, node: NodeInfo) -> None: ...
    def placeholder(self, tensor: "Tensor") -> Any: ...
    def require(self, condition: Value, problem: str) -> None: ...
    def unsupported(self, form: str) -> Exception: ...
    def measured(self, shape: Sequence[Size]) -> tuple[Size, ...]: ...
    def constant(self, values: Array) -> "Tensor": ...
    def compute(self, shape: Sequence[Size], dtype: str, element: Element) -> "Tensor": ...
    def view(self, tensor: "Tensor", shape: Sequence[Size]) -> "Tensor": ...


class Tensor:
    """Until it is stored, a kernel that reads it may compute its elements in passing."""

    def __init__(
        self,
        builder: Owner,
        shape: Sequence[Size],
        dtype: str,
        store: Callable[[], VmRegister],
        element: Element | None = None,
        data: Array | None = None,
    ) -> None:
        self.shape, self.dtype, self.data = tuple(shape), dtype, data
        self.rank, self.size = len(shape), math.prod(shape)
        self.is_empty = any(s.is_same(size, 0) for size in shape)
        self._builder, self._store, self._element = builder, store, element
        self._node, self._scope = builder.node, builder.scope
        self._plain = self._plain_elements()

    @functools.cached_property
    def register(self) -> VmRegister:
        assert self.data is not None or self._scope is self._builder.scope, "Store it beforehand."
        self._element = None
        with self._builder.working_on(self._node):
            return self._store()

    @functools.cached_property
    def placeholder(self) -> Any:
        return self._builder.placeholder(self.stored())

    @property
    def is_in_scope(self) -> bool:
        """Whether it is computed by the branch or body that is now being written."""
        return self.data is None and self._scope is self._builder.scope

    def stored(self) -> "Tensor":
        _ = self.register
        return self

    def share(self) -> None:
        """It has several readers, so it is to be computed only once."""
        self._element = None

    def __getitem__(self, where: Size | Sequence[Size]) -> Value:
        index = tuple(where) if isinstance(where, tuple | list) else (where,)
        assert len(index) == self.rank
        if self.is_empty:
            return s.cast(0, self.dtype)
        if s.is_known(*index) and index in self._plain:
            return self._plain[index]
        if self._element and self._builder.reads_once(self):
            value = s.cast(self._element(index), self.dtype)
            if s.weight_of(value) <= _HEAVIEST_FUSED:
                self._builder.cover(self._node)
                return value
        return s.Scalar(self.placeholder(*map(s.expression_of, index)), 1 + s.weight_of(*index))

    def at(self, index: Index) -> Value:
        """The element that is broadcast to `index`, which may have more axes."""
        own = index[len(index) - self.rank :]
        return self[[s.broadcast_place(*pair) for pair in zip(own, self.shape, strict=True)]]

    def numbers(self) -> list[Value]:
        """All its elements, for a short list of settings. Integers come as sizes."""
        if not s.is_known(*self.shape):
            raise self._builder.unsupported("a list of settings whose length depends on data")
        if self.data is not None:
            values = self.data.ravel().tolist()
        else:
            values = [self[index] for index in np.ndindex(*self.shape)]
        return [s.cast(v, "int64" if "int" in self.dtype else self.dtype) for v in values]

    def number(self) -> Value:
        self._builder.require(self.size == 1, "a setting is not a single number")
        return self.reshape(()).numbers()[0]

    def astype(self, dtype: str) -> "Tensor":
        if dtype == self.dtype:
            return self
        return self._builder.compute(self.shape, dtype, lambda index: self[index])

    def transpose(self, order: Sequence[int]) -> "Tensor":
        if list(order) == list(range(self.rank)):
            return self
        back = np.argsort(order).tolist()
        shape = [self.shape[axis] for axis in order]
        return self._builder.compute(shape, self.dtype, lambda i: self[[i[n] for n in back]])

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        if len(shape) == self.rank and all(map(s.is_same, shape, self.shape)):
            return self
        builder = self._builder
        shape = builder.measured(shape)
        builder.require(math.prod(shape) == self.size, "the new shape has another size")
        if self.data is not None and s.is_known(*shape):
            return builder.constant(self.data.reshape(shape))
        if self._plain and s.is_known(*shape):
            return builder.compute(
                shape, self.dtype, lambda i: self[s.unflat(s.flat(i, shape), self.shape)]
            )
        return builder.view(self, shape)

    def with_sizes(self, shape: Sequence[Size]) -> "Tensor":
        """The same, for sizes that are equal to its own but known under other names."""
        builder = self._builder
        if self._element and self._node is builder.node:
            return builder.compute(shape, self.dtype, self._element)
        return Tensor(builder, builder.measured(shape), self.dtype, lambda: self.register)

    def _plain_elements(self) -> dict[Index, Value]:
        """So that a size which passes through a tensor, as Shape's do, is still known after it."""
        if self.dtype != "int64" or not s.is_known(*self.shape) or self.size > LONGEST_SHAPE:
            return {}
        indices = list(np.ndindex(*self.shape))
        if self.data is not None:
            return {index: int(self.data[index]) for index in indices}
        if self._element is None:
            return {}
        with self._builder.reading(self.shape):
            values = {index: s.cast(self._element(index), "int64") for index in indices}
        return {index: value for index, value in values.items() if s.is_plain(value)}
