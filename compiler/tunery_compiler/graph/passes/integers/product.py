"""A product of bytes, apart from the operator that spells it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.passes.lower.convolutions import convolution_kernel
from tunery_compiler.graph.passes.lower.matmuls import matmul_kernel
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dtypes import BYTE, DTypes
from tunery_compiler.workloads.small_weights import DEEPEST_IN_INT32

_LARGEST_BYTE = 255


class Bytes(NamedTuple):
    data: ir.Value
    zero: ir.Value


@dataclass(frozen=True)
class Product:
    node: ir.Node
    left: Bytes
    right: Bytes | Array  # Weights have their zero point taken off, and the operator's layout.

    @classmethod
    def of(cls, node: ir.Node, left: Bytes, right: Bytes | Array) -> Self | None:
        """None unless a kernel can compute it."""
        product, shape = cls(node, left, right), nodes.shape(left.data)
        sides = (*left, *right) if isinstance(right, Bytes) else left
        if any(value.dtype != ir.DataType.UINT8 for value in sides):
            return None
        if isinstance(right, Bytes):
            return None if product._is_conv or len(nodes.shape(right.data)) < 2 else product
        if right.ndim not in (windows.RANKS if product._is_conv else (2,)):
            return None
        if product._is_conv and not dims.is_fixed(shape[1]):
            return None
        spans = product._matrix.max(0, initial=0) - product._matrix.min(0, initial=0)
        return product if spans.max() <= _LARGEST_BYTE else None

    @property
    def has_weights(self) -> bool:
        return not isinstance(self.right, Bytes)

    @property
    def columns(self) -> int:
        return self._matrix.shape[1]

    @property
    def largest_sums(self) -> Array:
        return _LARGEST_BYTE * np.abs(self._matrix).sum(0, np.float64)

    @property
    def fits_int32(self) -> bool:
        """Whatever the inputs. Integer operators wrap, but floats would not.

        A kernel checks an open depth in each run.
        """
        if self.has_weights:
            return bool(self.largest_sums.max() < 2**31)
        return dims.typical(nodes.shape(self.left.data)[-1]) <= DEEPEST_IN_INT32

    def by_column(self, rewrite: Rewrite, value: ir.Value) -> ir.Value:
        """In a shape that broadcasts to the result: with weights, one value for each column."""
        if not self.has_weights:
            return rewrite.reshape(value, ())
        value = rewrite.broadcast(value, (self.columns,))
        after = len(nodes.shape(self.left.data)) - 2 if self._is_conv else 0
        return rewrite.reshape(value, (self.columns, *[1] * after))

    def sums(self, rewrite: Rewrite, dtype: str, bias: Array | None = None) -> ir.Value:
        (data, zero), shape = self.left, nodes.shape(self.node.outputs[0])
        if isinstance(self.right, Bytes):
            kernel, inputs = matmul_kernel(rewrite, data, self.right.data, None, shape)
            return rewrite.kernel(
                _typed(kernel, BYTE, dtype), [*inputs, zero, self.right.zero], shape
            )
        is_narrow = self.right.min() >= -128 and self.right.max() < 128
        weights = self.right.astype(np.int8 if is_narrow else np.int16)
        biases = new_constant(np.zeros(self.columns, np.int32) + (0 if bias is None else bias))
        if not self._is_conv:
            kernel, inputs = matmul_kernel(rewrite, data, new_constant(weights), weights, shape)
            return rewrite.kernel(
                _typed(kernel, weights.dtype.name, dtype), [*inputs, zero, biases], shape
            )
        kernel = convolution_kernel(self.node, dims.typical(nodes.shape(data)[1]), weights)
        kernel = _typed(kernel, weights.dtype.name, dtype)
        zero = rewrite.broadcast(
            rewrite.reshape(zero, (dims.product(nodes.shape(zero)),)),
            kernel.workload.zero_point_shape,
        )
        return windows.channels_last_kernel(rewrite, self.node, data, kernel, [zero, biases])

    @property
    def _is_conv(self) -> bool:
        return "Conv" in self.node.op_type

    @property
    def _matrix(self) -> Array:
        assert not isinstance(self.right, Bytes)
        return self.right.reshape(len(self.right), -1).T if self._is_conv else self.right


def _typed(kernel: nodes.KernelOp, weights: str, outputs: str) -> nodes.KernelOp:
    dtypes = DTypes(inputs=BYTE, constants=weights, outputs=outputs)
    kernel.workload = kernel.workload.model_copy(update={"dtypes": dtypes})
    return kernel
