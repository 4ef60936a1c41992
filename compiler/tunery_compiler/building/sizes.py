"""Gives a graph's open sizes their values in a run, and checks what the graph asks of them."""

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from tunery.documents import InputTensor, OpenSize
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import Condition
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.instructions import Slot
from tunery_compiler.tensors.scalars import Size
from tunery_compiler.tensors.tensor import Tensor
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim, Symbol

_OPERATIONS: dims.Operations = {
    "quotient": lambda total, size: total // s.maximum(size, 1),
    "min": s.minimum,
    "max": s.maximum,
    "broadcast": lambda one, other: s.where(one == 1, other, one),
}


class RunSizes:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._values: dict[Symbol, Size] = {}

    def __getitem__(self, size: Dim) -> Size:
        (value,) = self._b.fixed(self._expression(size))
        if isinstance(slot := self._b.slots_of([value])[0], Slot):
            slot.typical = max(dims.typical(size), 1)
        return value

    def shape(self, value: ir.Value) -> list[Size]:
        return [self[size] for size in nodes.shape(value)]

    def bind(self, value: ir.Value, tensor: Tensor) -> None:
        """Names that have no value yet get the tensor's."""
        for size, own in zip(nodes.shape(value), tensor.shape, strict=True):
            for symbol in dims.symbols(size):
                self._values.setdefault(symbol, own)

    @contextlib.contextmanager
    def scoped(self) -> Iterator[None]:
        """What a subgraph measures holds only within it."""
        outer = dict(self._values)
        try:
            yield
        finally:
            self._values = outer

    def check_inputs(self, inputs: Sequence[InputTensor], tensors: Sequence[Tensor]) -> None:
        first: dict[str, tuple[str, Size]] = {}
        for spec, tensor in zip(inputs, tensors, strict=True):
            for axis, (size, own) in enumerate(zip(spec.shape, tensor.shape, strict=True)):
                if isinstance(size, OpenSize):
                    place = f"axis {axis} of input {spec.name!r}"
                    other, known = first.setdefault(size.name, (place, own))
                    message = f"The size {size.name!r} differs between {other} and {place}."
                    self._b.require_sizes(own == known, message)
                    self._check_range(size, own, place)

    def check(self, conditions: Sequence[Condition]) -> list[Condition]:
        """Returns those with a size that has not been measured yet."""
        waiting = []
        for condition in conditions:
            if self._values.keys() >= set(dims.symbols(condition.excess)):
                excess = self._expression(condition.excess)
                with self._b.working_on(condition.node):
                    holds = excess == 0 if condition.is_exact else excess >= 0
                    self._b.require(holds, condition.problem)
            else:
                waiting.append(condition)
        return waiting

    def _check_range(self, size: OpenSize, value: Size, place: str) -> None:
        if size.min:
            self._b.require_sizes(value >= size.min, f"The size of {place} is under {size.min}.")
        if size.max is not None:
            self._b.require_sizes(value <= size.max, f"The size of {place} is over {size.max}.")

    def _expression(self, size: Dim) -> Size:
        return dims.evaluate(size, self._values.__getitem__, _OPERATIONS)
