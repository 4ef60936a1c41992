"""Builds the nodes that replace another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tunery_compiler.graph import nodes
from tunery_compiler.graph.fold_constants import infer_and_fold
from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim

_OPSET = 13  # That of the nodes which passes write.


def _new_value() -> ir.Value:
    return ir.Value(name=nodes.new_name())


def _typed_value(shape: Sequence[Dim], dtype: ir.DataType) -> ir.Value:
    value = _new_value()
    value.dtype = dtype
    nodes.set_shape(value, shape)
    return value


def _onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def new_constant(data: ArrayLike) -> ir.Value:
    value = _new_value()
    nodes.set_constant(value, ir.tensor(np.asarray(data)))
    return value


class Rewrite:
    """New nodes go before the old one, and stand for the same source nodes."""

    def __init__(self, old: ir.Node) -> None:
        assert isinstance(old.graph, ir.Graph)
        self._old = old
        self._graph = old.graph
        self._covered = [old]

    def cover(self, others: Sequence[ir.Node]) -> None:
        """The new nodes do the work of these earlier ones too."""
        self._covered[:0] = others

    def operator(
        self, op_type: str, *inputs: ir.Value | None, opset: int = _OPSET, **attributes: Any
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, outputs=[_new_value()], version=opset)
        return infer_and_fold(self._insert(node))[0]

    def results(self, op_type: str, count: int, *inputs: ir.Value) -> list[ir.Value]:
        """Of an operator that has several."""
        outputs = [_new_value() for _ in range(count)]
        return infer_and_fold(
            self._insert(ir.node(op_type, inputs, outputs=outputs, version=_OPSET))
        )

    def sizes(self, sizes: Sequence[Dim]) -> ir.Value:
        """A list of int64, as a shape or the bounds of a slice."""
        if dims.is_fixed(*sizes):
            return new_constant(np.array(sizes, np.int64))
        value = _typed_value([len(sizes)], ir.DataType.INT64)
        self._insert(nodes.sizes_node(value, np.array(sizes, object)))
        return value

    def own(
        self, op_type: str, inputs: Sequence[ir.Value], shape: Sequence[Dim], **attributes: Any
    ) -> ir.Value:
        """An operator that only the compiler has. Its result has its first input's type."""
        result = _typed_value(shape, _onnx_type(nodes.dtype(inputs[0])))
        self._insert(nodes.own_node(op_type, inputs, [result], **attributes))
        return result

    def like_old(
        self, inputs: Sequence[ir.Value | None], opset: int | None = None, **attributes: Any
    ) -> list[ir.Value]:
        """The same operator on other inputs."""
        merged = {**self._old.attributes, **attributes}
        outputs = [_new_value() if old.name else ir.Value(name="") for old in self._old.outputs]
        node = ir.node(
            self._old.op_type, inputs, merged, outputs=outputs, version=opset or self._old.version
        )
        return infer_and_fold(self._insert(node))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        return self.operator("Transpose", value, perm=list(order))

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        if nodes.has_shape(value) and nodes.shape(value) == tuple(shape):
            return value
        result = self.operator("Reshape", value, self.sizes(shape), opset=14, allowzero=1)
        if not nodes.has_shape(result):
            nodes.set_shape(result, shape)
        return result

    def broadcast(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Each of its sizes must be 1, or that in `shape`."""
        if dims.product(nodes.shape(value)) != dims.product(shape):
            value = self.operator("Expand", value, self.sizes(shape))
        return value if dims.is_fixed(*nodes.shape(value), *shape) else self.reshape(value, shape)

    def conformed(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """A view repeats only an axis that is 1 in every run. Where one may be, this is a copy."""
        own = nodes.shape(value)
        pairs = zip(own, shape[len(shape) - len(own) :], strict=True)
        return self.broadcast(value, [1 if size == 1 else wanted for size, wanted in pairs])

    def stored_as(self, value: ir.Value, dtype: str) -> ir.Value:
        """For a kernel that keeps its tensors in another type than the graph's."""
        if nodes.dtype(value) == dtype:
            return value
        if (data := nodes.constant(value)) is not None:
            return new_constant(data.astype(dtype))
        if (earlier := nodes.producer(value)) and nodes.is_storage_cast(earlier):
            (source,) = nodes.operands(earlier)
            if nodes.dtype(source) == dtype:
                return source
        result = self.operator("Cast", value, to=_onnx_type(dtype))
        cast = result.producer()
        assert cast is not None
        cast.meta["is_storage_cast"] = True
        return result

    def slice(self, value: ir.Value, axis: int, start: Dim, stop: Dim) -> ir.Value:
        if stop - start == nodes.shape(value)[axis]:
            return value
        shape = [stop - start if n == axis else size for n, size in enumerate(nodes.shape(value))]
        bounds = (self.sizes([number]) for number in (start, stop, axis))
        return self.reshape(self.operator("Slice", value, *bounds), shape)

    def routine(
        self,
        routine: Routine,
        inputs: Sequence[ir.Value],
        results: Sequence[tuple[Sequence[Dim], ir.DataType]],
    ) -> list[ir.Value]:
        outputs = [_typed_value(*result) for result in results]
        node = ir.node(routine.name, inputs, domain=nodes.KERNEL_DOMAIN, outputs=outputs)
        self._insert(node).meta["routine"] = routine
        return outputs

    def kernel(
        self, kernel: nodes.KernelOp, inputs: Sequence[ir.Value], shape: Sequence[Dim]
    ) -> ir.Value:
        """`shape` is the workload's output shape, or any other view of the same memory."""
        output = _typed_value(shape, _onnx_type(kernel.workload.dtypes.outputs))
        node = ir.node(
            kernel.workload.operator, inputs, domain=nodes.KERNEL_DOMAIN, outputs=[output]
        )
        self._insert(node).meta["kernel"] = kernel
        return output

    def finish(self, *results: ir.Value | None) -> None:
        """None stands for a result that nothing uses."""
        for output, result in zip(self._old.outputs, results, strict=False):
            if result is None:
                continue
            if nodes.has_shape(output) and not all(map(nodes.is_fixed, (output, result))):
                result = self.reshape(result, nodes.shape(output))  # Its readers know it so.
            nodes.redirect(output, result)
        if not any(map(nodes.is_used, self._old.outputs)):
            self._graph.remove(self._old, safe=True)

    def _insert(self, node: ir.Node) -> ir.Node:
        self._graph.insert_before(self._old, node)
        nodes.absorb(node, self._covered)
        return node
