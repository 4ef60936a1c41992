"""A run of layers on one image, in which each result is read by the next layer alone."""

import itertools
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from tunery.arrays import Array
from tunery_compiler.workloads.products import Dense
from tunery_compiler.workloads.signature import Arguments, Item, Shape, Signature, fixed
from tunery_compiler.workloads.windowed import Conv, Pool, Windowed
from tunery_compiler.workloads.workload import Workload, dimensions

Layer = Annotated[Conv | Dense | Pool, Field(discriminator="operator")]


class Image(NamedTuple):
    batch: int
    height: int
    width: int


class Chain(Workload, frozen=True):
    """Its layers are workloads too. Its records say whether one kernel for all of them is faster.

    It takes the first layer's input, and then every layer's weights and operands.
    """

    operator: Literal["chain"] = "chain"
    takes_epilogue: ClassVar[bool] = False
    layers: tuple[Layer, ...] = Field(min_length=2)

    @model_validator(mode="after")
    def _is_a_run(self) -> Self:
        """An imported record may hold anything."""
        if not all(layer.is_plain and layer.has_work for layer in self.layers):
            raise ValueError("a chain's layers are float32, and have fixed sizes")
        pairs = itertools.pairwise(layer.signature for layer in self.layers)
        fits = all(one.outputs[0].size == other.inputs[0].size for one, other in pairs)
        if not (fits and any(isinstance(layer, Windowed) for layer in self.layers)):
            raise ValueError("a chain's layers pass one image on")
        return self

    @property
    def input_shapes(self) -> list[Shape]:
        return self.layers[0].input_shapes

    @property
    def output_shape(self) -> Shape:
        return self.layers[-1].output_shape

    @property
    def images(self) -> list[Image]:
        """That of each layer's result."""
        first = next(layer for layer in self.layers if isinstance(layer, Windowed))
        found = [Image(*fixed((first.batch, first.y.size, first.x.size)))]
        for layer in self.layers:
            is_windowed = isinstance(layer, Windowed)
            found.append(Image(*fixed(layer.output_shape[:3])) if is_windowed else found[-1])
        return found[1:]

    @property
    def signature(self) -> Signature:
        return Signature(*joined([layer.signature for layer in self.layers]).roles)

    @property
    def is_plain(self) -> bool:
        return False  # Plug-ins get its layers.

    @property
    def operations(self) -> int:
        return sum(layer.operations or 0 for layer in self.layers)

    @property
    def label(self) -> str:
        result = dimensions(*self.images[-1][1:], self.output_shape[-1])
        return f"chain of {len(self.layers)} layers to {result}"

    def by_layer(self, arguments: Arguments[Item]) -> list[Arguments[Item]]:
        """Each layer's constants and operands."""
        constants, operands = iter(arguments.constants), iter(arguments.operands)
        return [
            Arguments(
                (),
                tuple(next(constants) for _ in layer.signature.constants),
                tuple(next(operands) for _ in layer.signature.operands),
                (),
            )
            for layer in self.layers
        ]

    def compute(self, *arrays: Array) -> Array:
        """With the layers' operands after their weights."""
        given = self.signature.filled((*arrays, arrays[0]))
        (data,) = given.inputs
        for layer, own in zip(self.layers, self.by_layer(given), strict=True):
            result = layer.compute(data.reshape(fixed(layer.input_shapes[0])), *own.constants)
            data = layer.epilogue.on_arrays(result, own.operands)
        return data

    def result(self, arrays: Arguments[Array]) -> Array:
        return self.compute(*arrays.inputs, *arrays.constants, *arrays.operands)


def joined(layers: Sequence[Arguments[Item]]) -> Arguments[Item]:
    """A chain's arguments, from those of its layers."""
    constants = tuple(each for layer in layers for each in layer.constants)
    operands = tuple(each for layer in layers for each in layer.operands)
    return Arguments(layers[0].inputs, constants, operands, layers[-1].outputs)
