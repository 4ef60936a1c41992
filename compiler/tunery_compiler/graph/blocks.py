"""Constants that a file holds in blocks of a few bits. Their floats are made only if needed."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.workloads.blocks import packed, unpacked

_BLOCKS = "blocks"
_BITS = {ir.DataType.INT4: 4, ir.DataType.UINT4: 4, ir.DataType.INT8: 8, ir.DataType.UINT8: 8}
_LEAST_BLOCK = 16


@dataclass(frozen=True)
class Blocks:
    """A matrix of (steps - zeros) * scales. All are by line and block, and `steps` are packed.

    A line is a column, or with `axis` 1 a row. It has `length` values, so its last block may have
    some to spare.
    """

    steps: Array
    scales: Array
    zeros: Array
    bits: int
    length: int
    axis: int = 0
    rounds_input: bool = False  # A product with it first rounds its other side to bytes.

    @property
    def size(self) -> int:
        return self.steps.shape[-1] * 8 // self.bits

    def floats(self) -> Array:
        centred = unpacked(self.steps, self.bits).astype(np.float32) - self.zeros[..., None]
        lines = (centred * self.scales[..., None]).reshape(len(self.steps), -1)[:, : self.length]
        return lines if self.axis else lines.T

    def constant(self) -> ir.Value:
        shape = (len(self.steps), self.length) if self.axis else (self.length, len(self.steps))
        tensor = ir.LazyTensor(lambda: ir.tensor(self.floats()), ir.DataType.FLOAT, ir.Shape(shape))
        value = ir.Value(name=nodes.new_name())
        nodes.set_constant(value, tensor)
        value.meta[_BLOCKS] = self
        return value


def blocks_of(value: ir.Value) -> Blocks | None:
    return value.meta.get(_BLOCKS)


def note_blocks(dequantiser: ir.Node) -> None:
    """Of a DequantizeLinear with blocks that has been folded."""
    data, scale, zero = [*dequantiser.inputs, None][:3]
    size, axis = nodes.attribute(dequantiser, "block_size"), nodes.attribute(dequantiser, "axis", 1)
    steps, scales, zeros = map(nodes.constant, (data, scale, zero))
    assert data is not None and data.dtype is not None and steps is not None and scales is not None
    if data.dtype not in _BITS or steps.ndim != 2 or size % _LEAST_BLOCK or not steps.size:
        return
    bits, axis = _BITS[data.dtype], axis % 2
    shift = 2 ** (bits - 1) * data.dtype.is_signed()
    zeros = np.zeros(scales.shape) if zeros is None else zeros
    steps, zeros = (np.moveaxis(each.astype(np.int16) + shift, axis, 1) for each in (steps, zeros))
    filled = np.pad(steps.astype(np.uint8), [(0, 0), (0, -steps.shape[1] % size)])
    dequantiser.outputs[0].meta[_BLOCKS] = Blocks(
        packed(filled.reshape(len(steps), -1, size), bits),
        np.moveaxis(scales, axis, 1).astype(np.float32),
        zeros.astype(np.uint8),
        bits,
        steps.shape[1],
        axis,
    )
