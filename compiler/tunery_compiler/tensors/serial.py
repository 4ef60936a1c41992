"""Kernels written statement by statement, for work whose steps depend on each other."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor
from tunery_compiler.tir.program import Expr, Memory, Program, Register

_REFUSAL = "TuneryRefusal"  # The kind of error with which an artifact's own checks fail.
TENSOR_LOAD = tvm.ir.Op.get("te.tensor_load")


def refusal(unless: Expr, message: str) -> Any:
    # TVM's wrapper has the names of the first two arguments the wrong way round.
    return tirx.AssertStmt(unless, tvm.ir.StringImm(_REFUSAL), [tvm.ir.StringImm(message)])


class Code:
    """An element that is read from a tensor is loaded where it is used, unless `let` keeps it."""

    def __init__(self, program: Program, tensor_of: Callable[[Any], Tensor]) -> None:
        self.program = program
        self.memories: dict[Tensor, Memory] = {}
        self._tensor_of = tensor_of

    def memory(self, tensor: Tensor) -> Memory:
        if tensor not in self.memories:
            shape = [size if s.is_known(size) else size.expression for size in tensor.shape]
            name = f"tensor{len(self.memories)}"
            self.memories[tensor.stored()] = self.program.parameter(name, shape, tensor.dtype)
        return self.memories[tensor]

    def store(self, tensor: Tensor, where: Size | Sequence[Size], value: Value) -> None:
        """Only for what `Builder.empty` has made."""
        index = where if isinstance(where, tuple | list) else (where,)
        place = self.expression(s.flat(index, tensor.shape), "int64")
        self.memory(tensor).store(place, self.expression(s.cast(value, tensor.dtype)))

    def fill(self, tensor: Tensor, element: Callable[[Index], Value]) -> None:
        with self.each(tensor.shape) as index:
            self.store(tensor, index, element(index))

    def let(self, value: Value) -> Value:
        return value if s.is_plain(value) else s.Scalar(self.program.let(self.expression(value)))

    def variable(self, initial: Value) -> "Variable":
        return Variable(self, initial)

    def require(self, condition: Value, message: str) -> None:
        self.program.add(refusal(self.expression(condition), message))

    @contextlib.contextmanager
    def loop(self, count: Size, parallel: bool = False) -> Iterator[Size]:
        count = self.let(count)
        extent = count if s.is_known(count) else count.expression
        with self.program.loop("n", extent, parallel) as step:
            yield step if isinstance(step, int) else s.Scalar(step)

    @contextlib.contextmanager
    def each(self, shape: Sequence[Size]) -> Iterator[Index]:
        with contextlib.ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(size)) for size in shape)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self.program.when(self.expression(condition))

    def as_long_as(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self.program.as_long_as(self.expression(condition))

    def expression(self, value: Value, dtype: str | None = None) -> Expr:
        expression = s.expression_of(value, dtype or s.dtype_of(value))
        return tvm_ffi.structural_map(expression, (tvm.ir.Call, self._load))

    def _load(self, call: Any) -> Expr:
        if not call.op.same_as(TENSOR_LOAD):
            return call
        placeholder, *index = call.args
        tensor = self._tensor_of(placeholder)
        place = s.flat([s.Scalar(each) for each in index], tensor.shape)
        return self.memory(tensor).load(s.expression_of(place))


class Variable:
    def __init__(self, code: Code, initial: Value) -> None:
        self._code, self._dtype = code, s.dtype_of(initial)
        self._register = Register(code.program, code.expression(initial))

    def get(self) -> Value:
        """Its value where this is used."""
        return s.Scalar(self._register.get())

    def set(self, value: Value) -> None:
        self._register.set(self._code.expression(value, self._dtype))

    def add(self, value: Value) -> None:
        self.set(self.get() + value)
