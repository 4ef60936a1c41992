"""What converters are written with: new tensors, and the sizes that those have."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tvm import te

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.combiners import Combiner
from tunery_compiler.tensors.frame import Frame
from tunery_compiler.tensors.instructions import Count, Slot, VmRegister
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Element, Tensor
from tunery_compiler.tir.functions import SCHEDULED

# In a tensor whose shape depends on data, so that a stray size does not exhaust the memory.
MOST_ELEMENTS = 2**28
_MOST_ADDRESSED = 2**40  # Where the inputs' sizes decide, the limit is the machine's memory.
# Of one kernel. LLVM's time for it grows much faster than the number of its arguments.
MOST_OPERANDS = 16


class Builder(Frame):
    # Making tensors

    def held_in(self, register: VmRegister, shape: Sequence[Size], dtype: str) -> Tensor:
        return Tensor(self, shape, dtype, lambda: register).stored()

    def input(self, shape: Sequence[int | None], dtype: str) -> Tensor:
        """None is an open size."""
        register, fixed = self.assembler.parameter(), [n for n in shape if n is not None]
        if len(fixed) < len(shape):
            sizes = self.from_slots(self.assembler.sizes_of(register, shape), is_data=False)
            return self.held_in(register, sizes, dtype)
        if 0 in shape:  # Kernels refuse the strides that NumPy gives an empty array.
            return self.constant(np.zeros(fixed, dtype))
        return self.held_in(register, shape, dtype)

    def parameter(self, content: Any) -> VmRegister:
        self.parameters.append(content)
        return self.assembler.parameter()

    def constant(self, values: ArrayLike, dtype: str | None = None) -> Tensor:
        data = np.asarray(values, dtype)

        def store() -> VmRegister:
            if data.size:
                return self.parameter(data)
            return self.assembler.nothing(data.shape, data.dtype.name)

        return Tensor(self, data.shape, data.dtype.name, store, data=data)

    def empty(self, shape: Sequence[Size], dtype: str) -> Tensor:
        shape = self.measured(shape)
        sizes = self.slots_of(shape)
        count = math.prod(shape) if s.is_known(*shape) else self.scope.counts[sizes]
        return self.held_in(self.assembler.allocate(sizes, dtype, count), shape, dtype)

    def view(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """The first elements of `tensor`, which must have as many."""
        shape = self.measured(shape)

        def store() -> VmRegister:
            register = tensor.register
            self.flush_checks()
            return self.assembler.view(register, self.slots_of(shape))

        return Tensor(self, shape, tensor.dtype, store)

    def compute(self, shape: Sequence[Size], dtype: str, element: Element) -> Tensor:
        shape = self.measured(shape)
        store = functools.partial(self._run, shape, dtype, (), element)
        return Tensor(self, shape, dtype, store, element)

    def map(self, function: Callable[..., Value], *tensors: Tensor, dtype: str = "") -> Tensor:
        """With broadcasting. The type is by default that of the first."""
        shape = self.broadcast(*(tensor.shape for tensor in tensors))
        dtype = dtype or tensors[0].dtype
        return self.compute(shape, dtype, lambda i: function(*(t.at(i) for t in tensors)))

    def reduce(
        self,
        combiner: Combiner,
        shape: Sequence[Size],
        extents: Sequence[Size],
        dtype: str,
        term: Callable[[Index, Index], Value],
    ) -> Tensor:
        """`term` takes an index in `shape` and one in `extents`."""
        shape, extents, start = self.measured(shape), self.fixed(*extents), combiner.start(dtype)
        if all(s.is_same(extent, 1) for extent in extents):
            return self.compute(shape, dtype, lambda index: term(index, (0,) * len(extents)))
        if any(s.is_same(extent, 0) for extent in extents):
            filler = self.constant(start, dtype)
            return self.compute(shape, dtype, lambda _: filler[()])

        def element(index: Index) -> Value:
            axes = [
                None if s.is_same(extent, 1) else te.reduce_axis((0, s.expression_of(extent)), "k")
                for extent in extents
            ]
            pairs = zip(axes, extents, strict=True)
            inner = tuple(0 if axis is None else s.Scalar(axis.var, extent=n) for axis, n in pairs)
            reducer = te.comm_reducer(
                lambda x, y: combiner.join(s.Scalar(x), s.Scalar(y)).expression,
                lambda _: s.expression_of(start, dtype),
            )
            value = s.expression_of(s.cast(term(index, inner), dtype), dtype)
            return s.Scalar(reducer(value, [axis for axis in axes if axis is not None]))

        store = functools.partial(self._run, shape, dtype, extents, element)
        return Tensor(self, shape, dtype, store)

    def routine(self, routine: Routine, tensors: Sequence[Tensor]) -> None:
        for position, bound, what in routine.ranges([each.shape for each in tensors]):
            self.require_within(tensors[position], 0, bound, what)
        with self.serial(f"tunery_{routine.name}") as code:
            routine.emit(code.program, self._target, [code.memory(each) for each in tensors])

    # Sizes

    def fixed(self, *sizes: Size) -> tuple[Size, ...]:
        """The same values, computed once."""
        wanted = [size for size in sizes if self.reads_data(size)]
        found = iter(self._read(wanted) if wanted else ())
        return tuple(next(found) if self.reads_data(n) else self.computed(n) for n in sizes)

    def measured(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """A shape that a tensor can have."""
        if all(map(s.is_plain, shape)) and self.slots_of(shape) in self.scope.counts:
            return tuple(shape)
        shape = self.fixed(*shape)
        for size in shape:
            self.require(size >= 0, "a size would be negative")
        if s.is_known(*shape) or self.slots_of(shape) in self.scope.counts:
            return shape
        extent = math.prod(s.cast(s.maximum(size, 1), "float64") for size in shape)
        slots = [size for size in self.slots_of(shape) if isinstance(size, Slot)]
        most = MOST_ELEMENTS if any(slot.is_data for slot in slots) else _MOST_ADDRESSED
        self.require(extent <= most, f"a result would have over {most:,} elements")
        count = math.prod(shape)
        typical = math.prod(n.typical if isinstance(n, Slot) else n for n in self.slots_of(shape))
        self.scope.counts[self.slots_of(shape)] = Count(self.size_block(), count, typical)
        return shape

    def broadcast(self, *shapes: Sequence[Size]) -> tuple[Size, ...]:
        result: list[Size] = []
        for axis in range(-max(map(len, shapes)), 0):
            size, *others = (shape[axis] for shape in shapes if len(shape) >= -axis)
            for other in others:
                fits = (size == other) | (size == 1) | (other == 1)
                self.require(fits, "the shapes cannot be broadcast together")
                size, other = sorted((size, other), key=s.is_known, reverse=True)
                size = s.where(size == 1, other, size)
            result.append(size)
        return tuple(result)

    def sizes_of(self, register: VmRegister, shape: Sequence[int | None]) -> tuple[Size, ...]:
        return self.from_slots(self.assembler.sizes_of(register, shape), is_data=True)

    def _run(
        self, shape: Sequence[Size], dtype: str, extents: Sequence[Size], element: Element
    ) -> VmRegister:
        def body(*axes: Any) -> Any:
            index = (
                0 if s.is_same(n, 1) else s.Scalar(i, extent=n)
                for i, n in zip(axes, shape, strict=True)
            )
            return s.expression_of(s.cast(element(tuple(index)), dtype), dtype)

        if any(s.is_same(size, 0) for size in shape):
            return self.empty(shape, dtype).register
        with self.reading([*shape, *extents]) as covered:
            stage = te.compute(tuple(map(s.expression_of, shape)), body, "result")
        inputs, result = stage.op.input_tensors, self.empty(shape, dtype)
        function = te.create_prim_func([*inputs, stage], "int64").with_attr(SCHEDULED, True)
        self._call(function, [*map(self._tensor_of, inputs), result], "", covered)
        return result.register

    def _read(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        result = self.empty([len(sizes)], "int64")
        with self.serial("sizes") as code:
            for place, value in enumerate(sizes):
                code.store(result, place, value)
        return self.from_slots(self.assembler.numbers_in(result.register, len(sizes)), is_data=True)
