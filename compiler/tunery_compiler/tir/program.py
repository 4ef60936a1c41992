"""Writes a kernel as low-level TIR, loop by loop.

A schedule cannot say "flattened pixels with a real tail" or "prefetch the next panel", and it
is slower to lower, which tuning pays on every trial.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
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


def dtype_of(value: Expr) -> str:
    """That of one lane."""
    return str(value.ty.dtype).partition("x")[0]


def cast(dtype: str, value: Expr) -> Expr:
    """Each of its lanes to `dtype`."""
    wanted = f"{dtype}x{lanes}" if (lanes := lanes_of(value)) > 1 else dtype
    return value if str(value.ty.dtype) == wanted else tirx.Cast(wanted, value)


def reinterpreted(dtype: str, value: Expr) -> Expr:
    """The same bits, in as many lanes of `dtype` as they fill."""
    lanes = value.ty.dtype.bits * lanes_of(value) // (8 * itemsize(dtype))
    return tirx.reinterpret(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)


@functools.cache
def itemsize(dtype: str) -> int:
    return tvm.DataType(dtype).itemsize


def is_known(*values: object) -> bool:
    """Whether they are numbers already, and not only in a run."""
    return all(isinstance(value, int) for value in values)


def smaller(one: Index, other: Index) -> Index:
    return min(one, other) if is_known(one, other) else tirx.min(as_index(one), as_index(other))


def larger(one: Index, other: Index) -> Index:
    return max(one, other) if is_known(one, other) else tirx.max(as_index(one), as_index(other))


def equal(one: Index, other: Index) -> Expr | bool:
    return one == other if is_known(one, other) else tirx.EQ(as_index(one), as_index(other))


def as_float(value: Index) -> Expr | float:
    return float(value) if is_known(value) else cast("float32", value)


def divided(total: Index, size: Index) -> tuple[Index, Index]:
    """The quotient and the remainder of a `total` that is not negative.

    Dividing by a variable takes up to 90 cycles. Its reciprocal is computed before the loops, and
    gives the exact quotient of any total below 2**51.
    """
    if is_known(size):
        return total // size, total % size
    half, one = (splat(number, 1, "float64") for number in (0.5, 1.0))
    near = (cast("float64", as_index(total)) + half) * (one / cast("float64", size))
    quotient = cast("int64", near)
    return quotient, total - quotient * size


def ceil_div(total: Index, size: Index) -> Index:
    return divided(total + (size - 1), size)[0]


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
        self._start: Index = 0

    def after(self, offset: Index) -> "Memory":
        """The same memory, from there on."""
        rest = copy.copy(self)
        rest._start = self._start + offset
        return rest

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

    def _range(self, at: Index, lanes: int) -> Expr:
        at = as_index(at if equal(self._start, 0) is True else self._start + at)
        return at if lanes == 1 else tirx.Ramp(at, as_index(1), lanes)


class Register:
    """A variable."""

    def __init__(self, program: "Program", initial: Expr) -> None:
        self._program = program
        self._buffer = tirx.decl_buffer([1], initial.ty.dtype, "sum", scope="local", layout=None)
        program.add(_on_stack(self._buffer))  # From where LLVM moves it into a register.
        self.set(initial)

    def get(self) -> Expr:
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        self._program.add(tirx.BufferStore(self._buffer, value, [0]))


class Program:
    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._parameters: list[Expr] = []
        self._has_sizes = False
        self._linked: set[str] = set()
        self._scopes: list[list[Any]] = [[]]

    def finish(self, name: str) -> Any:
        attributes = {"global_symbol": name, "tirx.noalias": True}
        body = self.body()
        for source in sorted(filter(None, self._linked)):
            body = tirx.AttrStmt(as_index(0), "pragma_import_llvm", tvm.ir.StringImm(source), body)
        return tirx.PrimFunc(self._parameters, body).with_attrs(attributes)

    def link(self, llvm_ir: str) -> None:
        """Functions that the kernel calls. They are inlined."""
        self._linked.add(llvm_ir)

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

    def size(self, name: str) -> Expr:
        """A parameter that is a whole number."""
        self._has_sizes = True
        self._parameters.append(tirx.Var(name, "int64"))
        return self._parameters[-1]

    def scratch(
        self, name: str, size: Index, dtype: str = "float32", on_stack: bool = False
    ) -> Memory:
        """Memory that lasts until the enclosing loop's iteration ends."""
        buffer = tirx.decl_buffer([as_index(size)], dtype, name, layout=None)
        self.add(_on_stack(buffer) if on_stack else tirx.AllocBuffer(buffer))
        return Memory(self, buffer, [size])

    def let(self, value: Expr | int) -> Expr:
        """Compute `value` once, here."""
        if isinstance(value, int):
            return value
        # TVM takes seconds to reason about places that depend on open sizes.
        is_open = self._has_sizes and str(value.ty.dtype) == "int64"
        return self.hold(value) if is_open else self._bound(value)

    def _bound(self, value: Expr) -> Expr:
        variable = tirx.Var("value", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def hold(self, value: Expr) -> Expr:
        """Like `let`, but out of TVM's sight.

        TVM writes each `let` out within those that use it, which along a chain takes exponential
        time. LLVM makes the same code of both.
        """
        return self._bound(Register(self, value).get())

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
    def on_one_thread(self) -> Iterator[None]:
        """No loop in it is parallel."""
        threaded, self._threaded = self._threaded, False
        yield
        self._threaded = threaded

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.add(tirx.IfThenElse(condition, body, None))

    def cases(self, condition: Expr | bool) -> Iterator[bool]:
        """The caller's body is written for each value that a run can give `condition`."""
        if isinstance(condition, bool):
            yield condition
            return
        with self.when(condition):
            yield True
        with self.when(tirx.Not(condition)):
            yield False

    @contextlib.contextmanager
    def vectorised(self, lanes: int) -> Iterator[Index]:
        """A loop that TVM makes one step on vectors, in a kernel that gets all of its lowering."""
        with self.loop("lane", lanes) as lane:
            yield lane
        if lanes > 1:
            loop = self._scopes[-1].pop()
            self.add(tirx.For(lane, loop.min, loop.extent, tirx.ForKind.VECTORIZED, loop.body))

    @contextlib.contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.add(tirx.While(condition, body))

    def only_if(self, *conditions: Expr | bool) -> Iterator[None]:
        """Like `when`, for conditions that may be known: then there is no branch, or no body."""
        if any(condition is False for condition in conditions):
            return
        unknown = [condition for condition in conditions if condition is not True]
        with self.when(tirx.all(*unknown)) if unknown else contextlib.nullcontext():
            yield

    def pieces(
        self, name: str, total: Index, size: int, then: int = 1
    ) -> Iterator[tuple[Index, int]]:
        """Loop over `total` in pieces of `size`, yielding a piece's start and its fixed length.

        The caller's body is written once for the whole pieces and once for the tail. A tail that
        only a run shows goes in pieces of `then`, which must divide `size`, and last one by one.
        """
        if not is_known(total):
            done: Index = 0
            for length in dict.fromkeys((size, then, 1)):
                count = self.let((total - done) // length)
                with self.loop(name, count) as piece:
                    yield done + piece * length, length
                done = self.let(total // length * length)
            return
        whole, tail = divmod(total, size)
        if whole:
            with self.loop(name, whole) as piece:
                yield piece * size, size
        if tail:
            yield whole * size, tail

    def unrolled(self, name: str, total: Index, size: int) -> Iterable[tuple[Index, int]]:
        """Like `pieces`, but with no loop if the total is known."""
        return spans(total, size) if is_known(total) else self.pieces(name, total, size)

    def chunks(self, name: str, total: Index, size: int) -> Iterator[tuple[Index, Index]]:
        """Like `pieces`, for a body that takes any length, and so serves an unknown tail too."""
        if is_known(total):
            yield from self.pieces(name, total, size)
            return
        with self.loop(name, ceil_div(total, size)) as piece:
            yield from ((piece * size, length) for length in self.lengths(piece, total, size))

    def lengths(self, piece: Index, total: Index, size: int) -> Iterator[Index]:
        """Like `chunks`, where the caller has the loop: a branch for each length of `piece`."""
        if not is_known(total):
            yield self.let(smaller(total - piece * size, size))
            return
        whole, tail = divmod(total, size)
        if not whole or not tail:
            yield tail or size
            return
        with self.when(as_index(piece) < whole):
            yield size
        with self.when(as_index(piece) >= whole):
            yield tail


def _on_stack(buffer: Expr) -> Any:
    return tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.IntImm("bool", 1)})


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
