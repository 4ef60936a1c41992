"""Descriptions of tensors."""

import operator
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BaseModel, Field

STRING = "string"  # The type of an output that holds a classifier's labels.

_Optional = Annotated[
    bool,
    Field(
        exclude_if=operator.not_,
        description="An input that a call may leave out. It then has the model's own value.",
    ),
]


class TensorSpec(BaseModel):
    """A tensor's name, type and shape. An open dimension is a name or null."""

    name: str
    dtype: str
    shape: list[int | str | None] | None = Field(description="Null if even the rank is open.")

    @property
    def is_open(self) -> bool:
        return self.shape is None or not all(isinstance(size, int) for size in self.shape)

    @property
    def example_shape(self) -> list[int]:
        shape = [1, 3, 224, 224] if self.shape is None else self.shape
        return [size if isinstance(size, int) else 1 for size in shape]

    def describe(self) -> str:
        if self.shape is None:
            return f"{self.dtype} of any shape"
        return f"{self.dtype}[{', '.join('?' if d is None else str(d) for d in self.shape)}]"


class FixedTensor(BaseModel):
    """A tensor whose every dimension is known."""

    name: str
    dtype: str
    shape: list[int]
    optional: _Optional = False


class OpenSize(BaseModel, frozen=True):
    """A size that each call chooses. Those with the same name must be equal."""

    name: str
    typical: int = Field(description="The size that kernels are chosen for.")
    min: int = 0
    max: int | None = None

    def allows(self, size: int) -> bool:
        return self.min <= size and (self.max is None or size <= self.max)

    @property
    def range_in_words(self) -> str:
        return f"at least {self.min}" if self.max is None else f"from {self.min} to {self.max}"

    def __str__(self) -> str:
        if not self.min and self.max is None:
            return self.name
        return f"{self.name}={self.min}..{'' if self.max is None else self.max}"


class InputTensor(BaseModel):
    """An input as an artifact takes it."""

    name: str
    dtype: str
    shape: list[int | OpenSize]
    optional: _Optional = False

    @property
    def is_open(self) -> bool:
        return any(isinstance(size, OpenSize) for size in self.shape)

    @property
    def typical_shape(self) -> list[int]:
        return [size if isinstance(size, int) else size.typical for size in self.shape]

    def describe(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def at_typical_sizes(self) -> FixedTensor:
        return FixedTensor.model_validate(dict(self, shape=self.typical_shape))


def open_sizes_of(inputs: Sequence[InputTensor]) -> list[OpenSize]:
    sizes = (size for spec in inputs for size in spec.shape)
    return list(dict.fromkeys(size for size in sizes if isinstance(size, OpenSize)))


def describe_shapes(shapes: Mapping[str, Sequence[int]], most: int = 3) -> str:
    """As in "ids 1x32, mask 1x32". A decoder has too many inputs to list."""
    listed = [f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items() if shape]
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)
