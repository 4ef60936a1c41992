"""The steps of an LSTM that multiplies in integers, as ONNX Runtime's DynamicQuantizeLSTM does."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_compiler.kernels.micro import x86
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.routines.dynamic_quantisation import scale_and_zero
from tunery_compiler.kernels.routines.recurrence import BLOCK, Layer, Recurrence, batches
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import across_lanes, joined
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    splat,
)
from tunery_compiler.workloads.epilogue import OPERATIONS

PAIR = 2
_PEEPHOLES = 3


@dataclass(frozen=True)
class QuantisedRecurrence(Recurrence):
    """Each step rounds the hidden states to bytes, with one scale for the whole batch.

    The weights are integers: [ways, width / BLOCK, pairs of units, gates, BLOCK, PAIR]. In
    `vectors`, their scales follow the peepholes, a row for each gate.
    """

    units: int
    forgets_finished: bool  # Whether a sequence that has ended adds nothing to later steps' ranges.

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        for sizes in batches(program, target, tensors):
            _Layer(self, program, target, *sizes, *tensors).emit()


def _in_pairs(target: Target) -> Microkernel:
    """A routine can use none of the CPU's extensions."""
    words = (x86.AVX512_WORDS, x86.AVX2_WORDS, x86.SSE2_WORDS)
    fitting = (each for each in words if each.runs_on(target) and each.lanes == target.lanes)
    return next(fitting, replace(x86.SSE2_WORDS.portable, lanes=target.lanes))


class _Layer(Layer):
    form: QuantisedRecurrence

    def emit(self) -> None:
        program, self.units = self.program, self.form.units
        self._copy(self.first, self.states, self.states.shape[0] * self.state_size)
        rounded = program.scratch("before", self.state_size, "int16")
        scales = program.scratch("scales", self.ways)
        with program.loop("step", self.steps) as step:
            with program.loop("way", self.ways) as way:
                scales.store(way, self._quantise(step, way, rounded))
            for place, sums in self._products(step, rounded, range(self.gates)):
                scale = splat(scales.load(place.way), self.lanes)
                factors = (scale * self._vector(place, _PEEPHOLES + n) for n in range(self.gates))
                self._finish(place, *self._lstm(place, *map(operator.mul, sums, factors)))

    def _quantise(self, step: Index, way: Index, rounded: Memory) -> Expr:
        """Stores the hidden states in steps from the zero point, and returns the size of a step."""
        program, lanes = self.program, self.lanes
        scale, zero = scale_and_zero(program, *self._range(step, way))
        with program.loop("vector", self.batch * self.width // lanes) as vector:
            at = way * self.batch * self.width + vector * lanes
            steps = program.let(self.states.load(at, lanes) / splat(scale, lanes))
            bounds = (splat(splat(end, 1) - zero, lanes) for end in (0, 255))
            whole = cast("int32", OPERATIONS["round"](self.maths, steps, *bounds))
            rounded.store(at, cast("int16", whole))
        return scale

    def _range(self, step: Index, way: Index) -> list[Expr]:
        program, lanes = self.program, self.lanes
        ends = {pick: Register(program, splat(0, lanes)) for pick in (tirx.Min, tirx.Max)}
        with program.loop("row", self.batch) as row:
            counts = self._length(row) >= as_index(step) if self.form.forgets_finished else True
            for _ in program.only_if(counts):
                with program.loop("vector", self.width // lanes) as vector:
                    at = (way * self.batch + row) * self.width + vector * lanes
                    # Some activations leave no zeros in the padding.
                    is_unit = tirx.Ramp(as_index(vector * lanes), as_index(1), lanes) < self.units
                    values = program.let(self.maths.where(is_unit, self.states.load(at, lanes), 0))
                    for pick, end in ends.items():
                        end.set(pick(end.get(), values))
        return [program.let(across_lanes(program, end.get(), pick)) for pick, end in ends.items()]

    def _sums(
        self,
        hidden: Memory,
        first: Index,
        rows: int,
        block: Index,
        part: Index,
        gates: Sequence[int],
    ) -> list[Expr]:
        program, pairs, micro = self.program, self.weights.shape[2], _in_pairs(self.target)
        lanes = micro.lanes_on(self.target)
        places = [gate * BLOCK + lane for gate in gates for lane in range(0, self.lanes, lanes)]
        sums = [[Register(program, splat(0, lanes, "int32")) for _ in places] for _ in range(rows)]
        with program.loop("pair", pairs) as pair:
            start = (block * pairs + pair) * self.gates * BLOCK + part * self.lanes
            weights = [self.weights.load((start + at) * PAIR, lanes * PAIR) for at in places]
            for row, row_sums in enumerate(sums):
                states = hidden.load(first + row * self.width + pair * PAIR, PAIR)
                factors = program.let(micro.broadcast([states], lanes))
                for total, weight in zip(row_sums, weights, strict=True):
                    total.set(micro.multiply_add(program, factors, weight, total.get()))
        vectors = [cast("float32", total.get()) for row_sums in sums for total in row_sums]
        count = self.lanes // lanes
        return [joined(vectors[at : at + count]) for at in range(0, len(vectors), count)]

    def _from_end(self, step: Index, row: Index) -> Index:
        """Sequences start together, each from its end. That decides which states share a scale."""
        step, length = as_index(step), self._length(row)
        return self.program.let(tirx.Select(step < length, length - 1 - step, step))
