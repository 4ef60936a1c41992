"""Loops. What their bodies take from outside must be stored beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.instructions import VmRegister
from tunery_compiler.tensors.scalars import Size, Value
from tunery_compiler.tensors.tensor import Tensor

Pattern = Sequence[int | None]  # A shape, with None for each size that can change.

_FIRST_CAPACITY = 16


@dataclass
class Iteration:
    """What one round of a loop gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    goes_on: Tensor | None = None


def pattern_of(*shapes: Sequence[Size]) -> Pattern:
    """What the shapes, or patterns, have in common."""
    return [
        first if s.is_known(first) and all(s.is_same(first, other) for other in others) else None
        for first, *others in zip(*shapes, strict=True)
    ]


class CarriedTensor:
    def __init__(self, b: Builder, dtype: str, pattern: Pattern, register: VmRegister) -> None:
        self.dtype, self.pattern, self.register, self._b = dtype, pattern, register, b

    @classmethod
    def holding(cls, b: Builder, tensor: Tensor, pattern: Pattern) -> "CarriedTensor":
        variable = cls(b, tensor.dtype, pattern, VmRegister())
        variable.set(tensor)
        return variable

    def get(self) -> Tensor:
        """What it holds now, also after it is set again."""
        b, register = self._b, VmRegister()
        b.assembler.assign(register, self.register)
        return b.held_in(register, b.sizes_of(register, self.pattern), self.dtype)

    def set(self, tensor: Tensor) -> None:
        b = self._b
        if (tensor.rank, tensor.dtype) != (len(self.pattern), self.dtype):
            raise b.unsupported("a value whose rank or type changes from round to round")
        wanted = [
            n if size is None else size for n, size in zip(tensor.shape, self.pattern, strict=True)
        ]
        b.require_shape(tensor.shape, wanted, "a carried value")
        b.assembler.assign(self.register, tensor.register)


def flag_of(b: Builder, condition: Value) -> VmRegister:
    return b.compute((), "bool", lambda _: condition).register


def repeat(
    b: Builder,
    body: Callable[[Tensor, list[Tensor]], Iteration],
    count: Size | None,
    carried: Sequence[Tensor],
    patterns: Sequence[Pattern] | None = None,
    goes_on: Tensor | None = None,
) -> list[Tensor]:
    """`body` takes the round's number and the carried values.

    Returns the last of those, and then all rounds' stacked values along a new first axis. Without
    `goes_on`, only `count` ends the loop.
    """
    patterns = patterns or [pattern_of(tensor.shape) for tensor in carried]
    variables = [CarriedTensor.holding(b, *pair) for pair in zip(carried, patterns, strict=True)]
    counter = CarriedTensor.holding(b, b.constant(0, "int64"), ())
    going = CarriedTensor.holding(b, (goes_on or b.constant(True)).reshape(()), ())
    (most,) = b.fixed(2**62 if count is None else s.clamp(count, 0, 2**62))
    b.flush_checks()
    with b.assembler.loop(), b.inner_scope():
        number = counter.get()
        b.assembler.leave_unless(flag_of(b, going.get()[()] & (number[()] < most)))
        b.end_size_block()
        step = body(number, [variable.get() for variable in variables])
        stacks = [_push(b, tensor, number[()]) for tensor in step.stacked]
        for variable, tensor in zip(variables, step.carried, strict=True):
            variable.set(tensor)
        if goes_on and step.goes_on:
            going.set(step.goes_on.reshape(()))
        counter.set(b.map(lambda n: n + 1, number))
    rounds = counter.get()[()] if goes_on else most
    filled = (stack.get() for stack in stacks)
    return [*(v.get() for v in variables), *(b.view(t, (rounds, *t.shape[1:])) for t in filled)]


def _push(b: Builder, tensor: Tensor, place: Size) -> CarriedTensor:
    """Puts `tensor` on a stack, which doubles whenever it is full."""
    pattern = [None, *pattern_of(tensor.stored().shape)]
    stack = CarriedTensor(b, tensor.dtype, pattern, VmRegister())
    nothing = b.assembler.nothing([size or 0 for size in pattern], tensor.dtype)
    b.assembler.assign(stack.register, nothing, before_loop=True)
    old = stack.get()
    capacity, *shape = old.shape
    is_alike = s.all_of(x == y for x, y in zip(shape, tensor.shape, strict=True))
    b.require((place == 0) | is_alike, "a stacked value changes its shape")
    with b.assembler.when(flag_of(b, place == capacity)), b.inner_scope():
        larger = b.empty((s.maximum(2 * capacity, _FIRST_CAPACITY), *tensor.shape), tensor.dtype)
        with b.serial() as code, code.each(old.shape) as index:
            code.store(larger, index, old[index])
        stack.set(larger)
    roomy = stack.get()
    with b.serial() as code, code.each(tensor.shape) as index:
        code.store(roomy, (place, *index), tensor[index])
    return stack
