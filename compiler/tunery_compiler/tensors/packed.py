"""A sequence of tensors whose length, or order, only a run shows.

Its elements lie one after another in a heap, and a table says where. Neither is ever overwritten,
so sequences share them. Both double when they are full, so appending costs only what is appended.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import MOST_ELEMENTS, Builder
from tunery_compiler.tensors.flow import CarriedTensor, Pattern, flag_of, pattern_of
from tunery_compiler.tensors.scalars import Size
from tunery_compiler.tensors.serial import Code
from tunery_compiler.tensors.tensor import LONGEST_SHAPE, Tensor

# The columns of the table. Its first row holds only how many of the others have been written.
_START, _COUNT, _RANK, _SIZES = range(4)
_COLUMNS = _SIZES + LONGEST_SHAPE
_HEADER = (0, 0)

PART_PATTERNS: Sequence[Pattern] = ([None], (), [None, _COLUMNS], ())


@dataclass(frozen=True, eq=False)
class Packed:
    """`filled` is how much of the heap has been written, for whichever sequence.

    `patterns` are the shapes that the elements are expected to have. Reading one checks that.
    """

    heap: Tensor
    filled: Tensor
    table: Tensor
    length: Tensor
    patterns: Sequence[Pattern]

    @property
    def parts(self) -> list[Tensor]:
        """What a loop or a branch hands on."""
        return [self.heap, self.filled, self.table, self.length]

    @classmethod
    def of_parts(cls, parts: Iterator[Tensor], patterns: Sequence[Pattern]) -> "Packed":
        heap, filled, table, length = (next(parts).stored() for _ in PART_PATTERNS)
        return cls(heap, filled, table, length, patterns)

    def entry(self, position: Size, column: Size) -> Size:
        return self.table[position + 1, column]


def pack(b: Builder, tensors: Sequence[Tensor], dtype: str) -> Packed:
    heap = b.empty([sum(tensor.size for tensor in tensors)], dtype)
    sequence = _new(b, heap, len(tensors), [pattern_of(tensor.shape) for tensor in tensors])
    with b.serial("sequence") as code:
        code.store(sequence.filled, (), 0)
        code.store(sequence.table, _HEADER, 0)
    for tensor in tensors:
        _write(b, sequence, tensor, sequence.table[_HEADER])
    return sequence


def split(
    b: Builder, data: Tensor, axis: int, count: Size, size_of: Callable[[Size], Size], keeps: bool
) -> Packed:
    """Into `count` parts, whose sizes are not negative. Unless it `keeps` the axis, those are 1."""
    before, total, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    rows = data.reshape((outer, total * inner)).stored()
    is_in_order = s.is_same(outer, 1)
    heap = rows.reshape([data.size]).stored() if is_in_order else b.empty([data.size], data.dtype)
    pattern = [*pattern_of(before), *[None] * keeps, *pattern_of(after)]
    sequence, found = _new(b, heap, count, [pattern]), b.empty((), "int64")
    with b.serial("sequence") as code:
        done = code.variable(0)
        with code.loop(count) as part:
            size = code.let(size_of(part))
            shape = (*before, *[size] * keeps, *after)
            _describe(b, code, sequence, part, done.get() * outer * inner, shape)
            done.add(size)
        code.store(found, (), done.get())
        code.store(sequence.filled, (), data.size)
        code.store(sequence.table, _HEADER, count)
    b.require(found[()] == total, "the parts' sizes do not add up to that of the axis")
    if not is_in_order:
        with b.serial("sequence") as code:
            done = code.variable(0)
            with code.loop(count) as part:
                first, width = code.let(done.get()), code.let(size_of(part) * inner)
                with code.each((outer, width)) as (row, n):
                    code.store(heap, first * outer + row * width + n, rows[row, first + n])
                done.add(width)
    return sequence


def element(b: Builder, sequence: Packed, position: Size) -> Tensor:
    """The position must be in range."""
    pattern = _common_pattern(b, sequence)
    b.require(_fits(sequence, position, pattern), "the elements differ in rank or shape")
    sizes = (
        sequence.entry(position, _SIZES + n) if size is None else size
        for n, size in enumerate(pattern)
    )
    start, *shape = b.fixed(sequence.entry(position, _START), *sizes)
    heap = sequence.heap
    return b.compute(shape, heap.dtype, lambda index: heap[start + s.flat(index, shape)])


def inserted(b: Builder, sequence: Packed, tensor: Tensor, position: Size) -> Packed:
    """The position must be from 0 to the length."""
    length, count = sequence.length[()], tensor.stored().size
    is_full = sequence.filled[()] + count > sequence.heap.size
    sequence = _changed_if(b, is_full, sequence, lambda: _compacted(b, sequence, count))
    # Another sequence may have appended to this table already.
    is_free = (sequence.table[_HEADER] == length) & (length + 1 < sequence.table.shape[0])
    needs_copy = s.negate(is_free & (position == length))
    sequence = _changed_if(b, needs_copy, sequence, lambda: _moved(b, sequence, position, 1))
    _write(b, sequence, tensor, position)
    patterns = [*sequence.patterns, pattern_of(tensor.shape)]
    return replace(sequence, length=_scalar(b, length + 1), patterns=patterns)


def erased(b: Builder, sequence: Packed, position: Size) -> Packed:
    """The position must be in range."""
    last = sequence.length[()] - 1
    sequence = _changed_if(b, position != last, sequence, lambda: _moved(b, sequence, position, -1))
    return replace(sequence, length=_scalar(b, last))


def rank_of(b: Builder, sequence: Packed) -> int:
    return len(_common_pattern(b, sequence))


def joined(b: Builder, sequence: Packed, axis: int, is_new: bool) -> Tensor:
    """Along an axis, which may be a new one. There must be an element."""
    pattern, length = _common_pattern(b, sequence), sequence.length[()]
    others = [n for n in range(len(pattern)) if is_new or n != axis]
    model, total, are_alike = (b.empty((), dtype) for dtype in ("int64", "int64", "bool"))

    def size_of(part: Size) -> Size:
        return 1 if is_new else sequence.entry(part, _SIZES + axis)

    with b.serial("sequence") as code:
        last, done, misfits = code.variable(0), code.variable(0), code.variable(0)
        with code.loop(length) as part:
            last.set(s.where(size_of(part) > 0, part, last.get()))
            done.add(size_of(part))
        with code.loop(length) as part:
            sizes = ([sequence.entry(n, _SIZES + m) for n in (part, last.get())] for m in others)
            is_alike = s.all_of(own == other for own, other in sizes) | (size_of(part) == 0)
            misfits.add(s.where(is_alike & _fits(sequence, part, pattern), 0, 1))
        code.store(model, (), last.get())
        code.store(total, (), done.get())
        code.store(are_alike, (), misfits.get() == 0)
    b.require(are_alike[()], "the parts differ in their other sizes")
    wanted = (
        sequence.entry(model[()], _SIZES + n) if pattern[n] is None else pattern[n] for n in others
    )
    along, *shape = b.fixed(total[()], *wanted)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis:])
    shape.insert(axis, along)
    rows = b.empty((outer, math.prod(b.measured(shape)[axis:])), sequence.heap.dtype)
    with b.serial("sequence") as code:
        done = code.variable(0)
        with code.loop(length) as part:
            first, start = code.let(done.get()), code.let(sequence.entry(part, _START))
            width = code.let(size_of(part) * inner)
            with code.each((outer, width)) as (row, n):
                code.store(rows, (row, first + n), sequence.heap[start + row * width + n])
            done.add(width)
    return b.view(rows, shape)


def _new(b: Builder, heap: Tensor, length: Size, patterns: Sequence[Pattern]) -> Packed:
    table = b.empty((length + 1, _COLUMNS), "int64")
    return Packed(heap, b.empty((), "int64"), table, _scalar(b, length), patterns)


def _scalar(b: Builder, value: Size) -> Tensor:
    if s.is_known(value):
        return b.constant(value, "int64")
    result = b.empty((), "int64")
    with b.serial("sequence") as code:
        code.store(result, (), value)
    return result


def _common_pattern(b: Builder, sequence: Packed) -> Pattern:
    if len({len(pattern) for pattern in sequence.patterns}) != 1:
        raise b.unsupported("elements whose rank depends on data")
    return pattern_of(*sequence.patterns)


def _fits(sequence: Packed, position: Size, pattern: Pattern) -> s.Value:
    known = [(_RANK, len(pattern)), *enumerate(pattern, _SIZES)]
    return s.all_of(sequence.entry(position, n) == size for n, size in known if size is not None)


def _describe(
    b: Builder, code: Code, sequence: Packed, position: Size, start: Size, shape: Sequence[Size]
) -> None:
    if len(shape) > LONGEST_SHAPE:
        raise b.unsupported(f"elements of over {LONGEST_SHAPE} axes")
    for column, value in enumerate((start, math.prod(shape), len(shape), *shape)):
        code.store(sequence.table, (position + 1, column), value)


def _write(b: Builder, sequence: Packed, tensor: Tensor, position: Size) -> None:
    """There must be room for it in the heap, and a free row in the table."""
    with b.serial("sequence") as code:
        start = code.let(sequence.filled[()])
        with code.each(tensor.shape) as index:
            code.store(sequence.heap, start + s.flat(index, tensor.shape), tensor[index])
        _describe(b, code, sequence, code.let(position), start, tensor.shape)
        code.store(sequence.filled, (), start + tensor.size)
        code.store(sequence.table, _HEADER, sequence.table[_HEADER] + 1)


def _changed_if(
    b: Builder, condition: s.Value, sequence: Packed, change: Callable[[], Packed]
) -> Packed:
    """Its length stays."""
    if s.is_known(condition):
        return change() if condition else sequence
    pairs = zip(sequence.parts[:3], PART_PATTERNS, strict=False)
    variables = [CarriedTensor.holding(b, *pair) for pair in pairs]
    with b.assembler.when(flag_of(b, condition)), b.inner_scope():
        for variable, part in zip(variables, change().parts, strict=False):
            variable.set(part)
    heap, filled, table = (variable.get() for variable in variables)
    return replace(sequence, heap=heap, filled=filled, table=table)


def _compacted(b: Builder, old: Packed, more: Size) -> Packed:
    """In a new heap, with room for `more`. What has been erased stays behind."""
    length, filled = old.length[()], b.empty((), "int64")
    table = b.empty(old.table.shape, "int64")
    with b.serial("sequence") as code:
        done = code.variable(0)
        with code.loop(length) as part:
            with code.loop(_COLUMNS) as column:
                code.store(table, (part + 1, column), old.entry(part, column))
            code.store(table, (part + 1, _START), done.get())
            done.add(old.entry(part, _COUNT))
        code.store(filled, (), done.get())
        code.store(table, _HEADER, length)
    needed = filled[()] + more
    heap = b.empty([s.maximum(needed, s.minimum(2 * needed, MOST_ELEMENTS))], old.heap.dtype)
    new = replace(old, heap=heap, filled=filled, table=table)
    with b.serial("sequence") as code, code.loop(length) as part:
        source, start = (code.let(each.entry(part, _START)) for each in (old, new))
        with code.loop(old.entry(part, _COUNT)) as n:
            code.store(heap, start + n, old.heap[source + n])
    return new


def _moved(b: Builder, old: Packed, position: Size, by: int) -> Packed:
    """With a new table, in which a row is left free at `position`, or the one there is dropped."""
    kept = old.length[()] + min(by, 0)
    table = b.empty((2 * kept + 2, _COLUMNS), "int64")
    with b.serial("sequence") as code:
        with code.each((kept, _COLUMNS)) as (part, column):
            is_later = s.where(part < position, 0, 1)
            source, row = (part, part + is_later) if by > 0 else (part + is_later, part)
            code.store(table, (row + 1, column), old.entry(source, column))
        code.store(table, _HEADER, kept)
    return replace(old, table=table)
