"""The steps of a recurrent layer. What the input adds to each gate is computed beforehand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    equal,
    is_known,
    splat,
)
from tunery_compiler.tir.vector_math import VectorMath

BLOCK = CACHE_LINE  # The units are padded to whole blocks.
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
DEFAULT_ACTIVATIONS = {
    "RNN": ("tanh",),
    "GRU": ("sigmoid", "tanh"),
    "LSTM": ("sigmoid", "tanh", "tanh"),
}
ACTIVATIONS: dict[str, Callable[[VectorMath, Expr], Expr]] = {
    "relu": lambda maths, x: maths.maximum(x, 0),
    "sigmoid": VectorMath.sigmoid,
    "tanh": VectorMath.tanh,
}

_LEAST_PARALLEL_WORK = 100_000  # Products in a step. Below it, the threads' meeting costs more.
_SPARE_REGISTERS = 4
_MOST_ROWS = 12  # At an open batch, each number up to this has code of its own.


@dataclass(frozen=True)
class Recurrence(Routine):
    """The gates are in ONNX's order. Its inputs, where `width` is the padded number of units:

    - from the input: [steps, batch, ways, gates, width]
    - weights: [ways, width / BLOCK, units, gates, BLOCK]
    - vectors: [ways, count, width], which are an LSTM's peepholes or a GRU's inner bias
    - lengths: int32[batch]
    - first states: [states, ways, batch, width], the hidden state and an LSTM's cells

    It gives the hidden states, [steps, batch, ways, width], and the last states.
    """

    name = "recurrence"
    cell: str
    backwards: tuple[bool, ...]  # For each way.
    activations: tuple[str, ...]
    clip: float | None
    resets_product: bool  # A GRU's `linear_before_reset`.
    has_peepholes: bool

    def ranges(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[int, Any, str]]:
        return [(3, shapes[0][0] + 1, "a sequence's length")]

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        for sizes in batches(program, target, tensors):
            Layer(self, program, target, *sizes, *tensors).emit()


def batches(
    program: Program, target: Target, tensors: Sequence[Memory]
) -> Iterator[tuple[Index, int]]:
    """A batch and the lanes for it, once for each kind that needs code of its own."""
    batch = tensors[0].shape[1]
    # A lone sequence is bound by reading the weights, which whole cache lines do best.
    for is_lone in program.cases(equal(batch, 1)):
        yield (1, BLOCK) if is_lone else (batch, target.lanes)


@dataclass
class _Place:
    """A vector of units of one sequence, at one step."""

    way: Index
    time: Index
    row: Index
    unit: Index


@dataclass
class Layer:
    form: Recurrence
    program: Program
    target: Target
    batch: Index
    lanes: int
    from_input: Memory
    weights: Memory
    vectors: Memory
    lengths: Memory
    first: Memory
    sequence: Memory
    states: Memory

    def __post_init__(self) -> None:
        self.steps, _, self.ways, self.gates, self.width = self.from_input.shape
        self.units = self.weights.shape[2]
        self.state_size = self.ways * self.batch * self.width
        self.maths = VectorMath(self.program.let)

    def emit(self) -> None:
        program, form = self.program, self.form
        self._copy(self.first, self.states, self.states.shape[0] * self.state_size)
        before = program.scratch("before", self.state_size)
        if form.cell == "GRU" and not form.resets_product:
            self._gru_in_two_phases(before)
            return
        cells: dict[str, Callable[..., list[Expr]]]
        cells = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}
        with program.loop("step", self.steps) as step:
            self._copy(self.states, before, self.state_size)
            for place, products in self._products(step, before, range(self.gates)):
                self._finish(place, *cells[form.cell](place, *products))

    def _plain(self, place: _Place, product: Expr) -> list[Expr]:
        return [self._gate(place, 0, product, 0)]

    def _gru(self, place: _Place, update: Expr, reset: Expr, product: Expr) -> list[Expr]:
        inner = self._gate(place, 1, reset, 0) * (product + self._vector(place, 0))
        return self._blend(place, self._gate(place, 0, update, 0), inner)

    def _gru_in_two_phases(self, reset_state: Memory) -> None:
        """The last gate's product needs all units' reset gates."""
        updates = self.program.scratch("updates", self.state_size)
        with self.program.loop("step", self.steps) as step:
            for place, (update, reset) in self._products(step, self.states, [0, 1]):
                at = self._state_at(place)
                updates.store(at, self._gate(place, 0, update, 0))
                reset_state.store(at, self._gate(place, 1, reset, 0) * self._state(place, 0))
            for place, (product,) in self._products(step, reset_state, [2]):
                update = updates.load(self._state_at(place), self.lanes)
                self._finish(place, *self._blend(place, update, product + self._vector(place, 0)))

    def _blend(self, place: _Place, update: Expr, inner: Expr) -> list[Expr]:
        new = self._gate(place, 2, inner, 1)
        return [new + update * (self._state(place, 0) - new)]

    def _lstm(self, place: _Place, *products: Expr) -> list[Expr]:
        def gate(number: int, cells: Expr) -> Expr:
            total = products[number]
            if self.form.has_peepholes:
                total += self._vector(place, number) * cells
            return self._gate(place, number, total, 0)

        old = self._state(place, 1)
        new = self._gate(place, 3, products[3], 1)
        cells = self.program.let(gate(2, old) * old + gate(0, old) * new)
        return [gate(1, cells) * self._activate(cells, 2), cells]

    def _products(
        self, step: Index, hidden: Memory, gates: Sequence[int]
    ) -> Iterator[tuple[_Place, list[Expr]]]:
        """Yields each place, with the products of `hidden` and these gates' weights there."""
        program, lanes, blocks = self.program, self.lanes, self.width // BLOCK
        batch = self.batch if is_known(self.batch) else 2  # The least that a run can have here.
        is_large = self.ways * batch * self.width * self.units * len(gates) >= _LEAST_PARALLEL_WORK
        most_rows = min((self.target.registers - _SPARE_REGISTERS) // len(gates), _MOST_ROWS)
        with (
            program.loop("block", self.ways * blocks, parallel=is_large) as block,
            program.loop("part", BLOCK // lanes) as part,
        ):
            way, unit = block // blocks, block % blocks * BLOCK + part * lanes
            for first_row, rows in program.chunks("rows", self.batch, most_rows):
                # Through memory, so that the long code of a cell is written once for all rows.
                counts = [rows] if is_known(rows) else range(1, most_rows + 1)
                spilled = program.scratch("sums", max(counts) * len(gates) * lanes)
                first = (way * self.batch + first_row) * self.width
                for count in counts:
                    for _ in program.only_if(equal(rows, count)):
                        sums = self._sums(hidden, first, count, block, part, gates)
                        for number, total in enumerate(sums):
                            spilled.store(number * lanes, total)
                with program.loop("row", rows) as row:
                    starts = ((row * len(gates) + n) * lanes for n in range(len(gates)))
                    products = [spilled.load(at, lanes) for at in starts]
                    time = self._time(step, way, first_row + row)
                    yield _Place(way, time, first_row + row, unit), products

    def _sums(
        self,
        hidden: Memory,
        first: Index,
        rows: int,
        block: Index,
        part: Index,
        gates: Sequence[int],
    ) -> list[Expr]:
        """By row, and then by gate."""
        program, lanes = self.program, self.lanes
        sums = [[Register(program, splat(0, lanes)) for _ in gates] for _ in range(rows)]
        with program.loop("source", self.units) as source:
            start = (block * self.units + source) * self.gates * BLOCK + part * lanes
            weights = [self.weights.load(start + gate * BLOCK, lanes) for gate in gates]
            for row, row_sums in enumerate(sums):
                factor = program.let(splat(hidden.load(first + row * self.width + source), lanes))
                for total, weight in zip(row_sums, weights, strict=True):
                    total.set(factor * weight + total.get())
        return [total.get() for row_sums in sums for total in row_sums]

    def _time(self, step: Index, way: Index, row: Index) -> Index:
        first, *other = (
            self._from_end(step, row) if back else step for back in self.form.backwards
        )
        if not other:
            return first
        return self.program.let(tirx.Select(way < 1, as_index(first), as_index(other[0])))

    def _from_end(self, step: Index, row: Index) -> Index:
        return self.steps - 1 - step

    def _gate(self, place: _Place, gate: int, product: Expr, activation: int) -> Expr:
        at = self._sequence_at(place) * self.gates * self.width + gate * self.width + place.unit
        total = product + self.from_input.load(at, self.lanes)
        if (bound := self.form.clip) is not None:
            total = self.maths.minimum(self.maths.maximum(total, -bound), bound)
        return self._activate(total, activation)

    def _activate(self, value: Expr, activation: int) -> Expr:
        return self.program.let(ACTIVATIONS[self.form.activations[activation]](self.maths, value))

    def _vector(self, place: _Place, number: int) -> Expr:
        at = (place.way * self.vectors.shape[1] + number) * self.width + place.unit
        return self.vectors.load(at, self.lanes)

    def _state(self, place: _Place, number: int) -> Expr:
        at = number * self.state_size + self._state_at(place)
        return self.program.let(self.states.load(at, self.lanes))

    def _finish(self, place: _Place, *states: Expr) -> None:
        """Past its end, a sequence keeps its states and gives zeros."""
        program, output = self.program, self._sequence_at(place) * self.width + place.unit
        results = [program.let(state) for state in states]
        self.sequence.store(output, splat(0, self.lanes))
        with program.when(as_index(place.time) < self._length(place.row)):
            self.sequence.store(output, results[0])
            for number, result in enumerate(results):
                self.states.store(number * self.state_size + self._state_at(place), result)

    def _length(self, row: Index) -> Expr:
        return self.lengths.load(row).astype("int64")

    def _state_at(self, place: _Place) -> Index:
        return (place.way * self.batch + place.row) * self.width + place.unit

    def _sequence_at(self, place: _Place) -> Index:
        return (place.time * self.batch + place.row) * self.ways + place.way

    def _copy(self, source: Memory, destination: Memory, size: Index) -> None:
        with self.program.loop("line", size // BLOCK) as line:
            destination.store(line * BLOCK, source.load(line * BLOCK, BLOCK))
