"""The best elements of each row, by a heap. Of equal elements the earlier is the better.

NaN is larger than any number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Expr, Index, Memory, Program, Register, as_index

_Entry = tuple[Expr, Expr]  # A value, and its position in the row.


@dataclass(frozen=True)
class TopK(Routine):
    """Along the last axis. Takes the data, and gives values and positions, the best first."""

    name = "top_k"
    largest: bool

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        data, values, positions = tensors
        *rows, length = data.shape
        count = values.shape[-1]
        row_count = tirx.Select(as_index(count) > 0, as_index(math.prod(rows)), as_index(0))
        with program.loop("row", row_count, parallel=True) as row:
            heap = Heap(program, values, positions, row * count, self.largest)

            def entry(position: Index) -> _Entry:
                return program.let(data.load(row * length + position)), as_index(position)

            with program.loop("first", count) as filled:
                place = count - 1 - filled
                heap.sink(entry(place), place, count)
            worst = Register(program, heap.get(0)[0])
            with program.loop("other", length - count) as other:
                value, position = entry(count + other)
                # One comparison turns most away. A NaN on either side passes it.
                loses = value <= worst.get() if self.largest else value >= worst.get()
                with (
                    program.when(tirx.Not(loses)),
                    program.when(heap.is_better((value, position), heap.get(0))),
                ):
                    heap.sink((value, position), 0, count)
                    worst.set(heap.get(0)[0])
            with program.loop("worst", count - 1) as removed:
                end = count - 1 - removed
                last = heap.get(end)
                heap.put(end, heap.get(0))
                heap.sink(last, 0, end)


@dataclass
class Heap:
    """It lies in one row of the results, and has the worst entry at its root."""

    program: Program
    values: Memory
    positions: Memory
    start: Index
    largest: bool

    def get(self, place: Index) -> _Entry:
        let, at = self.program.let, self.start + place
        return let(self.values.load(at)), let(self.positions.load(at))

    def put(self, place: Index, entry: _Entry) -> None:
        self.values.store(self.start + place, entry[0])
        self.positions.store(self.start + place, entry[1])

    def is_better(self, one: _Entry, other: _Entry) -> Expr:
        high, low = (one[0], other[0]) if self.largest else (other[0], one[0])
        wins, ties = high > low, tirx.EQ(high, low)
        if str(high.ty.dtype).startswith("float"):
            wins = tirx.Or(wins, tirx.And(tirx.isnan(high), tirx.Not(tirx.isnan(low))))
            ties = tirx.Or(ties, tirx.And(tirx.isnan(high), tirx.isnan(low)))
        return tirx.Or(wins, tirx.And(ties, one[1] < other[1]))

    def sink(self, entry: _Entry, place: Index, size: Index) -> None:
        """Put `entry` at `place`, or as far below as keeps the order."""
        program, end = self.program, as_index(size)
        hole, child = Register(program, as_index(place)), Register(program, as_index(2 * place + 1))
        with program.as_long_as(child.get() < end):
            left = program.let(child.get())
            right = program.let(tirx.Min(left + 1, end - 1))
            worse = program.let(
                tirx.Select(self.is_better(self.get(left), self.get(right)), right, left)
            )
            below = self.get(worse)
            child.set(end)
            with program.when(self.is_better(entry, below)):
                self.put(hole.get(), below)
                hole.set(worse)
                child.set(2 * worse + 1)
        self.put(hole.get(), entry)
