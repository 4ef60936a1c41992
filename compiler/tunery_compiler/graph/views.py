"""Sees through nodes that only move data, so that a kernel can use it where it lies.

Each node changes the strides of its input, as it would those of a NumPy array. If a chain of them
ends with one stride for each axis, it is an offset and those strides.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.shape_rules import Span, slice_spans
from tunery_compiler.workloads import View, dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

_REORDERING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_SELECTING = ("Slice", "Split", "Gather", "Expand")


@dataclass
class Viewed:
    """`view` of `value`, times `factor`, is what `passed` would have computed."""

    value: ir.Value
    view: View
    passed: list[ir.Node]
    factor: float = 1.0


class _Run(NamedTuple):
    length: Dim
    stride: Dim


@dataclass(frozen=True)
class _Layout:
    """Where a tensor's elements lie. An axis into which others were merged has several runs."""

    offset: Dim
    axes: Sequence[Sequence[_Run]]

    @classmethod
    def of(cls, value: ir.Value) -> "_Layout":
        shape = nodes.shape(value)
        runs = (_Run(size, dims.product(shape[n + 1 :])) for n, size in enumerate(shape))
        return cls(0, [_joined([run]) for run in runs])

    def reshaped(self, shape: Shape) -> "_Layout | None":
        runs, axes = _joined([run for axis in self.axes for run in axis]), []
        for size in reversed(shape):
            axes.append(own := list[_Run]())
            while size != 1 and runs:
                length, stride = runs.pop()
                if (rest := dims.exact_quotient(size, length)) is not None:
                    own.insert(0, _Run(length, stride))
                    size = rest
                elif (rest := dims.exact_quotient(length, size)) is not None:
                    own.insert(0, _Run(size, stride))
                    runs.append(_Run(rest, stride * size))
                    size = 1
                else:
                    return None
            if size != 1:
                return None
        return None if runs else _Layout(self.offset, axes[::-1])

    def transposed(self, order: Sequence[int]) -> "_Layout":
        return _Layout(self.offset, [self.axes[axis] for axis in order])

    def cut(self, axis: int, span: Span | None) -> "_Layout | None":
        if span is None or len(runs := self.axes[axis]) > 1:
            return None
        first, length, step = span
        stride, axes = runs[0].stride if runs else 0, list(self.axes)
        axes[axis] = _joined([_Run(length, stride * step)])
        return _Layout(self.offset + first * stride, axes)

    def broadcast(self, shape: Shape) -> "_Layout | None":
        axes = [*[[]] * (len(shape) - len(self.axes)), *self.axes]
        axes = [runs or _joined([_Run(size, 0)]) for runs, size in zip(axes, shape, strict=True)]
        sizes = tuple(dims.product(run.length for run in runs) for runs in axes)
        return _Layout(self.offset, axes) if sizes == tuple(shape) else None

    def view(self, value: ir.Value, sizes: KernelSizes) -> View | None:
        """In the kernel's own names for the sizes."""
        if any(len(runs) > 1 for runs in self.axes):
            return None
        strides = [runs[0].stride if runs else 0 for runs in self.axes]
        wanted = [dims.product(nodes.shape(value)), self.offset, *strides]
        found = [size for size in map(sizes.express, wanted) if size is not None]
        if len(found) < len(wanted):
            return None
        return View(size=found[0], offset=found[1], strides=tuple(found[2:]))

    @property
    def is_in_rows(self) -> bool:
        return all(run.stride == 1 for run in self.axes[-1])


_Step = Callable[[_Layout], _Layout | None]


def source_view(value: ir.Value, shape: Shape, sizes: KernelSizes, scales: bool = False) -> Viewed:
    """The earliest tensor that holds `value`, broadcast to `shape`, with each row in one piece.

    With `scales`, it looks past multiplications by a number too.
    """
    steps: list[_Step] = [lambda layout: layout.broadcast(shape)]
    best = _viewed(value, steps, sizes, needs_rows=False)
    assert best is not None
    passed, factor = list[ir.Node](), 1.0
    while (node := nodes.producer(value)) is not None:
        if scales and (scaling := nodes.scaling(node)):
            value, factor = scaling[0], factor * scaling[1]
        elif nodes.is_operator(node, *_REORDERING, *_SELECTING) and _has_shapes(node):
            value, steps = nodes.operands(node)[0], [*_steps(node, value), *steps]
        else:
            break
        passed.append(node)
        if found := _viewed(value, steps, sizes):
            best = replace(found, passed=[*passed], factor=factor)
    return best


def destination_view(value: ir.Value, sizes: KernelSizes) -> Viewed:
    """The latest tensor that `value` is reordered into, with each row in one piece."""
    best = _viewed(value, [], sizes, needs_rows=False)
    assert best is not None
    passed, steps = list[ir.Node](), list[_Step]()
    while (node := nodes.sole_consumer(value)) is not None:
        if not (nodes.is_operator(node, *_REORDERING) and _has_shapes(node)):
            break
        value = node.outputs[0]
        passed.append(node)
        steps.insert(0, _undoing(node))
        if found := _viewed(value, steps, sizes):
            best = replace(found, passed=[*passed])
    return best


def _viewed(
    value: ir.Value, steps: Sequence[_Step], sizes: KernelSizes, needs_rows: bool = True
) -> Viewed | None:
    layout: _Layout | None = _Layout.of(value)
    for step in steps:
        layout = layout and step(layout)
    view = layout and (layout.is_in_rows or not needs_rows) and layout.view(value, sizes)
    return Viewed(value, view, []) if view else None


def _has_shapes(node: ir.Node) -> bool:
    return all(map(nodes.has_elements, (nodes.operands(node)[0], *node.outputs)))


def _undoing(node: ir.Node) -> _Step:
    if node.op_type == "Transpose":
        return lambda layout: layout.transposed(np.argsort(nodes.order_of(node)).tolist())
    return lambda layout: layout.reshaped(nodes.shape(nodes.operands(node)[0]))


def _steps(node: ir.Node, output: ir.Value) -> Iterator[_Step]:
    """They take the layout of the node's first input to that of `output`."""
    shape = nodes.shape(output)
    if node.op_type == "Transpose":
        yield lambda layout: layout.transposed(nodes.order_of(node))
    elif node.op_type == "Expand":
        yield lambda layout: layout.broadcast(shape)
    else:
        for axis, span in _spans(node, output).items():
            yield functools.partial(_Layout.cut, axis=axis, span=span)
        yield lambda layout: layout.reshaped(shape)


def _spans(node: ir.Node, output: ir.Value) -> dict[int, Span | None]:
    """For each axis that is cut. None if its positions do not step evenly."""
    shape = nodes.shape(nodes.operands(node)[0])
    if node.op_type in _REORDERING:
        return {}
    if node.op_type == "Slice":
        return slice_spans(node, shape) or {0: None}
    axis = nodes.attribute(node, "axis", 0) % len(shape)
    if node.op_type == "Split":
        lengths = [nodes.shape(part)[axis] for part in node.outputs]
        place = node.outputs.index(output)
        return {axis: (sum(lengths[:place]), lengths[place], 1)}
    indices, size = nodes.constant(node.inputs[1]), shape[axis]
    if indices is None or not isinstance(size, int) or (np.abs(indices + 0.5) > size).any():
        return {axis: None}
    places = (indices.ravel() % size).tolist()
    steps = set(np.diff(places).tolist()) or {1}
    return {axis: (places[0], len(places), steps.pop()) if len(steps) == 1 else None}


def _joined(runs: Sequence[_Run]) -> list[_Run]:
    """The same positions, with one run wherever two have no gap between them."""
    result: list[_Run] = []
    for run in runs:
        if result and run.length != 1 and result[-1].stride == run.length * run.stride:
            result[-1] = _Run(result[-1].length * run.length, run.stride)
        elif run.length != 1:
            result.append(run)
    return result
