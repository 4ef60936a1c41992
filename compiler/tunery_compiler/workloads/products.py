"""Matrix products."""

import math
from typing import ClassVar, Literal

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim, product, typical
from tunery_compiler.workloads.signature import Shape
from tunery_compiler.workloads.workload import Workload, dimensions


class Dense(Workload, frozen=True):
    """A matrix times constant weights. A 1x1 convolution is one too."""

    operator: Literal["dense"] = "dense"
    is_product: ClassVar[bool] = True
    rows: Dim
    depth: int
    columns: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.rows, self.depth)]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, self.columns)

    @property
    def weight_shape(self) -> Shape:
        return (self.depth, self.columns)

    @property
    def operations(self) -> int:
        return 2 * typical(self.rows) * self.depth * self.columns

    @property
    def label(self) -> str:
        return f"dense {dimensions(self.rows, self.depth)} by {dimensions(*self.weight_shape)}"

    def compute(self, *arrays: Array) -> Array:
        return arrays[0] @ arrays[1]


class MatMul(Workload, frozen=True):
    """A batch of products whose both sides arrive at run time."""

    operator: Literal["matmul"] = "matmul"
    is_product: ClassVar[bool] = True
    batch: Dim
    rows: Dim
    depth: Dim
    columns: Dim

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.rows, self.depth), (self.batch, self.depth, self.columns)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.rows, self.columns)

    @property
    def input_spreads(self) -> list[float]:
        return [1, 1 / math.sqrt(max(typical(self.depth), 1))]

    @property
    def operations(self) -> int:
        return 2 * typical(self.depth * product(self.output_shape))

    def compute(self, *arrays: Array) -> Array:
        return arrays[0] @ arrays[1]
