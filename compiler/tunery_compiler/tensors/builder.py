"""Collects the kernels and the VM function of one graph."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import ArrayLike
from tvm import te, tirx

from tunery.errors import InputError, quoted
from tunery.manifest import KernelCall
from tunery_compiler.kernels.program import Program
from tunery_compiler.kernels.routine import Routine
from tunery_compiler.kernels.scheduled import SCHEDULED
from tunery_compiler.target import Target
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.bytecode import Assembler, Register, Sizes, Slot
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.serial import Code
from tunery_compiler.tensors.tensor import Element, Tensor

# In a tensor whose shape only a run shows, so that a stray size does not exhaust the memory.
MOST_ELEMENTS = 2**28


@dataclass(frozen=True)
class Combiner:
    """How a reduction joins two values, and what it starts from for a type."""

    join: Callable[[Value, Value], Value]
    start: Callable[[str], Value]


SUM = Combiner(lambda x, y: x + y, lambda _: 0)
PRODUCT = Combiner(lambda x, y: x * y, lambda _: 1)
MAXIMUM = Combiner(s.maximum, lambda dtype: s.limits(dtype)[0])
MINIMUM = Combiner(s.minimum, lambda dtype: s.limits(dtype)[1])
# It vectorises better than MAXIMUM, but may pass over NaN.
QUICK_MAXIMUM = Combiner(s.function("max"), MAXIMUM.start)


@dataclass(frozen=True)
class Node:
    """What is being converted. `sources` are the uploaded model's nodes that it stands for."""

    operator: str = "output"
    sources: Sequence[str] = ()
    opset: int = 0
    outputs: int = 1


@dataclass
class Kernels:
    """Those without a template, with their names. Equal ones are one."""

    names: dict[Any, str] = field(default_factory=dict)

    def add(self, function: Any, label: str) -> str:
        key = tvm_ffi.StructuralKey(function.without_attr("global_symbol"))
        return self.names.setdefault(key, f"{label}_{len(self.names)}")

    def functions(self) -> list[Any]:
        return [key.key.with_attr("global_symbol", name) for key, name in self.names.items()]


@dataclass
class _Scope:
    """The function, a branch or a loop's body, with the capacity of each shape measured in it."""

    capacities: dict[tuple[int | Slot, ...], Slot]


class Builder:
    def __init__(self, kernels: Kernels, target: Target) -> None:
        self.assembler = Assembler()
        self.node, self.scope = Node(), _Scope({})
        self.parameters: list[Any] = []  # What the function takes after its inputs.
        self.calls: list[KernelCall] = []
        self._kernels, self._target = kernels, target
        self._tensors: dict[str, Tensor] = {}  # By their placeholders' names.
        self._slots: dict[Any, Slot] = {}
        self._checks: list[tuple[Value, str, Node]] = []
        self._work: Sequence[Size] | None = None
        self._covered: list[str] = []

    # Making tensors

    def held_in(self, register: Register, shape: Sequence[Size], dtype: str) -> Tensor:
        return Tensor(self, shape, dtype, lambda: register).stored()

    def input(self, shape: Sequence[int], dtype: str) -> Tensor:
        register = self.assembler.parameter()
        if 0 in shape:  # Kernels refuse the strides that NumPy gives an empty array.
            return self.constant(np.zeros(shape, dtype))
        return self.held_in(register, shape, dtype)

    def parameter(self, content: Any) -> Register:
        self.parameters.append(content)
        return self.assembler.parameter()

    def constant(self, values: ArrayLike, dtype: str | None = None) -> Tensor:
        data = np.asarray(values, dtype)

        def store() -> Register:
            if data.size:
                return self.parameter(data)
            return self.assembler.nothing(data.shape, data.dtype.name)

        return Tensor(self, data.shape, data.dtype.name, store, data=data)

    def empty(self, shape: Sequence[Size], dtype: str) -> Tensor:
        shape = self.measured(shape)
        sizes = tuple(self._sizes(shape))
        capacity = math.prod(shape) if s.is_known(*shape) else self.scope.capacities[sizes]
        return self.held_in(self.assembler.allocate(sizes, dtype, capacity), shape, dtype)

    def view(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """The first elements of `tensor`, which must have as many."""
        shape = self.measured(shape)

        def store() -> Register:
            register = tensor.register
            self.flush_checks()
            return self.assembler.view(register, self._sizes(shape))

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
            inner = tuple(0 if axis is None else s.Scalar(axis.var) for axis in axes)
            reducer = te.comm_reducer(
                lambda x, y: combiner.join(s.Scalar(x), s.Scalar(y)).expression,
                lambda _: s.expression_of(start, dtype),
            )
            value = s.expression_of(s.cast(term(index, inner), dtype), dtype)
            return s.Scalar(reducer(value, [axis for axis in axes if axis is not None]))

        store = functools.partial(self._run, shape, dtype, extents, element)
        result = Tensor(self, shape, dtype, store)
        if s.is_known(*extents):
            return result
        has_terms = s.all_of(extent > 0 for extent in extents)  # Else TVM writes nothing.
        return self.map(lambda value: s.where(has_terms, value, start), result)

    @contextlib.contextmanager
    def serial(self, label: str = "") -> Iterator[Code]:
        code = Code(Program(threaded=self._target.threads > 1), self._tensor_of)
        with self.reading(None):
            yield code
        self._call(code.program.finish("serial"), list(code.memories), label, [])

    def routine(self, routine: Routine, tensors: Sequence[Tensor]) -> None:
        for position, valid, what in routine.ranges([each.shape for each in tensors]):
            self.require_within(tensors[position], valid.start, valid.stop, what)
        with self.serial(f"tunery_{routine.name}") as code:
            routine.emit(code.program, self._target, [code.memory(each) for each in tensors])

    # Sizes

    def fixed(self, *sizes: Size) -> tuple[Size, ...]:
        """The same values, computed once."""
        wanted = [size for size in sizes if not s.is_plain(size)]
        found = iter(self._evaluate(len(wanted), lambda _: wanted) if wanted else ())
        return tuple(size if s.is_plain(size) else next(found) for size in sizes)

    def measured(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """A shape that a tensor can have."""
        if all(map(s.is_plain, shape)) and tuple(self._sizes(shape)) in self.scope.capacities:
            return tuple(shape)
        self.require(s.all_of(size >= 0 for size in shape), "a size would be negative")
        if s.is_known(*shape):
            return tuple(shape)
        extent = math.prod(s.cast(s.maximum(size, 1), "float64") for size in shape)
        self.require(
            extent <= MOST_ELEMENTS, f"a result would have over {MOST_ELEMENTS:,} elements"
        )
        wanted = [size for size in shape if not s.is_plain(size)]

        def with_capacity(code: Code) -> list[Size]:
            # The VM keeps a free buffer of every size that it has seen, so it must see few.
            count, capacity = code.let(math.prod(shape)), code.variable(1)
            with code.as_long_as(capacity.get() < count):
                capacity.add(capacity.get())
            return [capacity.get(), *wanted]

        capacity, *found = self._evaluate(1 + len(wanted), with_capacity)
        shape = [size if s.is_plain(size) else found.pop(0) for size in shape]
        self.scope.capacities[tuple(self._sizes(shape))] = self._slots[capacity.expression]
        return tuple(shape)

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

    def sizes_of(self, register: Register, shape: Sequence[int | None]) -> tuple[Size, ...]:
        return self._values(self.assembler.sizes_of(register, shape))

    # Checks

    def require(self, condition: Value, problem: str) -> None:
        """It is checked before any kernel that is called later."""
        if not s.is_known(condition):
            self._checks.append((condition, problem, self.node))
        elif not condition:
            advice = "Check the input shapes, or export the model again."
            raise InputError("invalid_model", f"{_refusal(self.node, problem)} {advice}")

    def require_shape(self, found: Sequence[Size], wanted: Sequence[Size], what: str) -> None:
        problem = f"{what} has shape {describe(found)}, and would need {describe(wanted)}"
        self.require(len(found) == len(wanted), problem)
        self.require(s.all_of(x == y for x, y in zip(found, wanted, strict=True)), problem)

    def require_within(self, tensor: Tensor, start: Size, stop: Size, what: str) -> None:
        bounds = f"{start} to {stop - 1}" if s.is_known(start, stop) else "of its axis"
        problem = f"{what} is outside the range {bounds}"
        self.require_each(tensor, lambda value: s.is_within(value, start, stop), problem, stop)

    def require_each(
        self, tensor: Tensor, holds: Callable[[Any], Any], problem: str, bound: Size = 0
    ) -> None:
        """For integers. `holds` may be given them all in an array, if its `bound` is known."""
        if tensor.data is not None and s.is_known(bound):
            self.require(bool(np.all(holds(tensor.data))), problem)
        elif not tensor.is_empty:
            with self.serial("check") as code, code.each(tensor.shape) as index:
                value = code.let(s.cast(tensor[index], "int64"))
                code.require(holds(value), _refusal(self.node, problem))

    def flush_checks(self) -> None:
        checks, self._checks = self._checks, []
        if checks:
            with self.working_on(checks[0][2]), self.serial("check") as code:
                for condition, problem, node in checks:
                    code.require(condition, _refusal(node, problem))

    def unsupported(self, form: str) -> InputError:
        return InputError(
            "unsupported_operator",
            f"Tunery cannot compile {self.node.operator} with {form} "
            f"({quoted(self.node.sources)}). Export the model without that.",
        )

    # For tensors and control flow

    def call(self, kernel: str, arguments: Sequence[Register | Slot], covered: list[str]) -> None:
        self.flush_checks()
        self.assembler.call(kernel, arguments)
        nodes = dict.fromkeys([*covered, *self.node.sources])
        self.calls.append(KernelCall(kernel=kernel, nodes=list(nodes)))

    @contextlib.contextmanager
    def working_on(self, node: Node) -> Iterator[None]:
        outer, self.node = self.node, node
        yield
        self.node = outer

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[None]:
        outer, self.scope = self.scope, _Scope(dict(self.scope.capacities))
        yield
        self.flush_checks()
        self.scope = outer

    @contextlib.contextmanager
    def reading(self, work: Sequence[Size] | None) -> Iterator[list[str]]:
        """While a kernel is written whose loops are `work`. Yields the nodes that it absorbs."""
        outer = self._work, self._covered
        self._work, self._covered = work, []
        yield self._covered
        self._work, self._covered = outer

    def reads_once(self, tensor: Tensor) -> bool:
        """Whether the kernel has no more steps than the tensor has elements."""
        if self._work is None:
            return False
        work, size = (_magnitude(shape) for shape in (self._work, tensor.shape))
        return work[0] <= size[0] and work[1] <= size[1]

    def cover(self, node: Node) -> None:
        self._covered += node.sources

    def placeholder(self, tensor: Tensor) -> Any:
        name = f"tensor{len(self._tensors)}"
        self._tensors[name] = tensor
        return te.placeholder(tuple(map(s.expression_of, tensor.shape)), tensor.dtype, name)

    def _tensor_of(self, placeholder: Any) -> Tensor:
        return self._tensors[placeholder.op.name]

    def _run(
        self, shape: Sequence[Size], dtype: str, extents: Sequence[Size], element: Element
    ) -> Register:
        def body(*axes: Any) -> Any:
            index = (
                0 if s.is_same(n, 1) else s.Scalar(i) for i, n in zip(axes, shape, strict=True)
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

    def _call(self, function: Any, tensors: list[Tensor], label: str, covered: list[str]) -> None:
        """The kernel takes the sizes that it uses, and then the tensors."""
        used = [size.expression for t in tensors for size in t.shape if not s.is_known(size)]
        if self._slots:
            tvm_ffi.structural_walk(function.body, (tvm.ir.Var, used.append))
        sizes = [size for size in dict.fromkeys(used) if size in self._slots]
        function = tirx.PrimFunc([*sizes, *function.params], function.body, attrs=function.attrs)
        name = self._kernels.add(function, label or self.node.operator.lower())
        arguments = [*(self._slots[size] for size in sizes), *(t.register for t in tensors)]
        self.call(name, arguments, covered)

    def _evaluate(self, count: int, values: Callable[[Code], Sequence[Size]]) -> tuple[Size, ...]:
        result = self.empty([count], "int64")
        with self.serial("sizes") as code:
            for place, value in enumerate(values(code)):
                code.store(result, place, value)
        return self._values(self.assembler.numbers_in(result.register, count))

    def _values(self, sizes: Sizes) -> tuple[Size, ...]:
        def value(slot: Slot) -> Size:
            variable = tirx.Var(f"size{slot.number}", "int64")
            self._slots[variable] = slot
            return s.Scalar(variable)

        return tuple(value(size) if isinstance(size, Slot) else size for size in sizes)

    def _sizes(self, shape: Sequence[Size]) -> Sizes:
        return [size if s.is_known(size) else self._slots[size.expression] for size in shape]


def describe(shape: Sequence[Size]) -> str:
    return f"[{', '.join(str(size) if s.is_known(size) else '?' for size in shape)}]"


def _refusal(node: Node, problem: str) -> str:
    return f"{node.operator} node {quoted(node.sources)} cannot take its inputs: {problem}."


def _magnitude(shape: Sequence[Size]) -> tuple[int, int]:
    known = [size for size in shape if s.is_known(size)]
    return len(shape) - len(known), math.prod(known)
