"""A kernel's arguments: their roles, their order and their types."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim, product

Shape = tuple[Dim, ...]

Item = TypeVar("Item", covariant=True)
Other = TypeVar("Other")


def fixed(shape: Iterable[Dim]) -> tuple[int, ...]:
    """The same sizes, where none can be open."""
    return tuple(map(operator.index, shape))  # type: ignore[arg-type]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array.shape, array.dtype.name)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Arguments(Generic[Item]):
    """One item for each argument of a kernel, such as its type, its array or its buffer."""

    inputs: tuple[Item, ...]
    constants: tuple[Item, ...]  # Weights, which are packed when the model is built.
    operands: tuple[Item, ...]  # Of the epilogue.
    outputs: tuple[Item, ...]

    @property
    def roles(self) -> tuple[tuple[Item, ...], ...]:
        """In the order of a call."""
        return self.inputs, self.constants, self.operands, self.outputs

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain(*self.roles)

    def map(self, function: Callable[[Item], Other]) -> "Arguments[Other]":
        return self.filled(map(function, self))

    def filled(self, items: Iterable[Other]) -> "Arguments[Other]":
        """The same roles with other items, which come in the order of a call."""
        rest = iter(items)
        return Arguments(*(tuple(next(rest) for _ in role) for role in self.roles))


class Signature(Arguments[TensorType]):
    @property
    def is_float32(self) -> bool:
        return all(tensor.dtype == "float32" for tensor in self)

    def with_constants(self, packed: Iterable[TensorType]) -> "Signature":
        return Signature(self.inputs, tuple(packed), self.operands, self.outputs)
