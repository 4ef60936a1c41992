"""A product with weights of a few bits, which have a scale for each block along the depth."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from pydantic import Field

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim, typical
from tunery_compiler.workloads.dtypes import BYTE, DTypes
from tunery_compiler.workloads.rounding import on_block_levels
from tunery_compiler.workloads.signature import Arguments, Shape
from tunery_compiler.workloads.workload import Workload, dimensions

_STORED = {"bfloat16": ml_dtypes.bfloat16, "float32": "<f4", BYTE: BYTE}


def unpacked(data: Array, bits: int) -> Array:
    """Along the last axis. A byte's low bits come first."""
    parts = [data >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*data.shape[:-1], data.shape[-1] * len(parts))


def packed(steps: Array, bits: int) -> Array:
    count = 8 // bits
    return np.bitwise_or.reduce([steps[..., n::count] << n * bits for n in range(count)])


class BlockDense(Workload, frozen=True):
    """A weight is (steps - zero) * scale. If it `rounds`, so is each block of its input.

    Its constant has the bytes of one `record` for each column and block.
    """

    operator: Literal["block_dense"] = "block_dense"
    dtypes: DTypes = Field(
        default=DTypes(constants=BYTE), validation_alias="dtype", serialization_alias="dtype"
    )
    rows: Dim
    depth: int
    columns: int
    bits: Literal[4, 8]
    block: int = Field(gt=0, multiple_of=16)
    scales: Literal["float32", "bfloat16"]
    zeros: Literal["uint8", "float32"] | None  # With none, each is the middle of the steps.

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    @property
    def record(self) -> np.dtype[Any]:
        zero = [("zero", _STORED[self.zeros])] if self.zeros else []
        steps = "steps", BYTE, (self.block * self.bits // 8,)
        return np.dtype([steps, ("scale", _STORED[self.scales]), *zero])

    def constant_of(self, steps: Array, scales: Array, zeros: Array | None) -> Array:
        """All are by column and block. `steps` are packed into bytes."""
        records = np.empty((self.columns, self.blocks), self.record)
        records["steps"], records["scale"] = steps, scales
        if self.zeros:
            records["zero"] = zeros
        return records.view(BYTE)

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.rows, self.depth)]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, self.columns)

    @property
    def weight_shape(self) -> Shape:
        return (self.columns, self.blocks * self.record.itemsize)

    @property
    def is_quantised(self) -> bool:
        return True

    @property
    def operations(self) -> int:
        return 2 * typical(self.rows) * self.depth * self.columns

    @property
    def label(self) -> str:
        sides = dimensions(self.rows, self.depth), dimensions(self.depth, self.columns)
        return f"dense {sides[0]} by {sides[1]}, in {self.bits} bits"

    def result(self, arrays: Arguments[Array]) -> Array:
        (rows,) = arrays.inputs
        left = on_block_levels(rows, self.block) if self.rounds else rows
        return self.compute(left, *arrays.constants)

    def compute(self, *arrays: Array) -> Array:
        records = arrays[1].astype(BYTE).view(self.record)
        weights = unpacked(records["steps"], self.bits).astype(np.float32)
        weights -= records["zero"][..., None] if self.zeros else 2 ** (self.bits - 1)
        weights *= records["scale"].astype(np.float32)[..., None]
        return arrays[0] @ weights.reshape(self.columns, -1)[:, : self.depth].T
