"""Writes a kernel as low-level TIR, loop by loop.

A schedule cannot say "flattened pixels with a real tail" or "prefetch the next panel", and it
is slower to lower, which tuning pays on every trial.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

Expr = Any  # A TVM expression.
Index = Any  # An int, or a TVM expression of type int64.

_LINE_BYTES = 64
CACHE_LINE = _LINE_BYTES // 4  # In float32 elements.


def as_index(value: Index) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def splat(value: Expr | float, lanes: int, dtype: str = "float32") -> Expr:
    """`dtype` is for a Python number."""
    number = tirx.IntImm if "int" in dtype else tirx.FloatImm
    scalar = number(dtype, value) if isinstance(value, int | float) else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def lanes_of(value: Expr) -> int:
    return value.ty.dtype.lanes


def cast(dtype: str, value: Expr) -> Expr:
    """Each of its lanes to `dtype`."""
    wanted = f"{dtype}x{lanes}" if (lanes := lanes_of(value)) > 1 else dtype
    return value if str(value.ty.dtype) == wanted else tirx.Cast(wanted, value)


@functools.cache
def itemsize(dtype: str) -> int:
    return tvm.DataType(dtype).itemsize


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def spans(total: int, size: int) -> list[tuple[int, int]]:
    """`total` cut into pieces of `size`, as (start, length). The last may be shorter."""
    return [(start, min(size, total - start)) for start in range(0, total, size)]


class Memory:
    """Flat memory, whatever its shape."""

    def __init__(self, program: "Program", buffer: Expr, shape: Sequence[Index]) -> None:
        self.shape, self.dtype = tuple(shape), str(buffer.dtype)
        self.itemsize = itemsize(self.dtype)
        self.line = _LINE_BYTES // self.itemsize  # The elements in a cache line.
        self._program = program
        self._buffer = buffer

    def load(self, at: Index, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self._buffer, [self._range(at, lanes)])

    def store(self, at: Index, value: Expr) -> None:
        where = self._range(at, lanes_of(value))
        self._program.add(tirx.BufferStore(self._buffer, value, [where]))

    def prefetch(self, at: Index) -> None:
        """Fetch a line into the L2 cache. An address past the end is harmless."""
        for_reading, into_l2, as_data = 0, 2, 1
        address = tirx.address_of(self.load(at))
        call = tirx.call_llvm_intrin(
            "void", "llvm.prefetch", address, for_reading, into_l2, as_data
        )
        self._program.add(tirx.Evaluate(call))

    def prefetch_span(self, at: Index, size: int) -> None:
        lines = ceil_div(size, self.line)
        for first, count in self._program.pieces("line", lines, 8):
            for line in range(count):
                self.prefetch(at + (first + line) * self.line)

    @staticmethod
    def _range(at: Index, lanes: int) -> Expr:
        return as_index(at) if lanes == 1 else tirx.Ramp(as_index(at), as_index(1), lanes)


class Register:
    """A variable."""

    def __init__(self, program: "Program", initial: Expr) -> None:
        self._program = program
        self._buffer = tirx.decl_buffer([1], initial.ty.dtype, "sum", scope="local", layout=None)
        # Without this, TVM takes the memory from its heap, and LLVM cannot keep it in a register.
        on_stack = {"disable_lower_builtin": tirx.IntImm("bool", 1)}
        program.add(tirx.AllocBuffer(self._buffer, annotations=on_stack))
        self.set(initial)

    def get(self) -> Expr:
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        self._program.add(tirx.BufferStore(self._buffer, value, [0]))


class Program:
    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._parameters: list[Expr] = []
        self._scopes: list[list[Any]] = [[]]

    def finish(self, name: str) -> Any:
        attributes = {"global_symbol": name, "tirx.noalias": True}
        return tirx.PrimFunc(self._parameters, self.body()).with_attrs(attributes)

    def body(self) -> Any:
        return _sequence(self._scopes[0])

    def add(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def parameter(self, name: str, shape: Sequence[Index], dtype: str = "float32") -> Memory:
        tensor = tirx.decl_buffer([as_index(size) for size in shape], dtype, name, layout=None)
        flat = tirx.decl_buffer([as_index(math.prod(shape))], dtype, name, layout=None)
        self._parameters.append(tensor)
        self._scopes[0].insert(0, tirx.DeclBuffer(flat, data=tensor.data))
        return Memory(self, flat, shape)

    def scratch(self, name: str, size: int, dtype: str = "float32") -> Memory:
        """Memory that lasts until the enclosing loop's iteration ends."""
        buffer = tirx.decl_buffer([as_index(size)], dtype, name, layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return Memory(self, buffer, [size])

    def let(self, value: Expr | int) -> Expr:
        """Compute `value` once, here."""
        if isinstance(value, int):
            return value
        variable = tirx.Var("value", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def hold(self, value: Expr) -> Expr:
        """Like `let`, but out of TVM's sight.

        TVM writes each `let` out within those that use it, which along a chain takes exponential
        time. LLVM makes the same code of both.
        """
        return self.let(Register(self, value).get())

    @contextlib.contextmanager
    def loop(self, name: str, count: Index, parallel: bool = False) -> Iterator[Index]:
        if isinstance(count, int) and count == 1:
            yield 0
            return
        variable = tirx.Var(name, "int64")
        kind = tirx.ForKind.PARALLEL if parallel and self._threaded else tirx.ForKind.SERIAL
        self._scopes.append([])
        yield variable
        body = _sequence(self._scopes.pop())
        self.add(tirx.For(variable, as_index(0), as_index(count), kind, body))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.add(tirx.IfThenElse(condition, body, None))

    @contextlib.contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.add(tirx.While(condition, body))

    def pieces(self, name: str, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """Loop over `total` in pieces of `size`, yielding a piece's start and its fixed length.

        The caller's body is written once for the whole pieces and once for the tail.
        """
        whole, tail = divmod(total, size)
        if whole:
            with self.loop(name, whole) as piece:
                yield piece * size, size
        if tail:
            yield whole * size, tail

    def lengths(self, piece: Index, total: int, size: int) -> Iterator[int]:
        """Like `pieces`, where the caller has the loop: a branch for each length of `piece`."""
        whole, tail = divmod(total, size)
        if not whole or not tail:
            yield tail or size
            return
        with self.when(as_index(piece) < whole):
            yield size
        with self.when(as_index(piece) >= whole):
            yield tail


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
