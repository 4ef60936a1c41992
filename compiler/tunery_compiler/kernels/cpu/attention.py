"""Attention that never stores more than a few scores.

Queries lie along the lanes. A panel of them meets the keys chunk by chunk, and keeps a running
maximum and sum for its softmax (Dao et al., FlashAttention, 2022). Neither crosses lanes, and
both products read their left side, keys and values, as it lies in memory.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx

from tunery_compiler.kernels.bandwidth import (
    L2_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.cpu.attention_steps import FEWEST_IN_A_PANEL, attend_singly, is_step
from tunery_compiler.kernels.cpu.heads import LOWEST, Head, Matrix
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left, Store
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm, Tilings
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.tir.lanes import across_lanes, resized, transposed
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    ceil_div,
    is_known,
    smaller,
    spans,
    splat,
)
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads import Attention, Workload, dims

_CYCLES_PER_POWER = 8
_NARROW_ROWS = 8  # With one vector in each, fewer rows would wait for their sums.


class AttentionTemplate(ProgramTemplate[Attention]):
    name = "attention"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Attention) and not is_step(workload)

    def space(self) -> Space:
        work = self.workload

        def chunks(knobs: Knobs) -> Iterator[int]:
            for keys in (48, 96, 192):
                rows = knobs["rows"]
                if not isinstance(work.keys, int):
                    yield ceil_div(keys, rows) * rows
                elif (count := ceil_div(work.keys, keys)) > 1 or keys // 2 < max(work.keys, 25):
                    # Else a smaller size is the same.
                    yield min(ceil_div(work.keys, count * rows) * rows, work.keys)

        most_rows = dims.maximum(work.keys, work.columns)
        tile = Tilings(most_rows, work.queries, FLOAT32, self.target).tile()
        return Grid(*tile, Knob("chunk", chunks, given=["rows"]), Knob("copy", (1, 0)))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"])

    def estimate(self, knobs: Knobs) -> float:
        work, lanes = self.workload, self.target.lanes
        heads, queries, keys = map(
            dims.typical, (dims.product(work.batch), work.queries, work.keys)
        )
        vectors = ceil_div(queries, lanes)
        cycles = vectors * (keys * _CYCLES_PER_POWER + 4 * (work.depth + work.columns))
        for _, length in spans(keys, knobs["chunk"]):
            for rows, depth in ((length, work.depth), (work.columns, length)):
                cycles += int(costs.arithmetic_cycles(self._product(rows, depth, queries, knobs)))
        data = 4 * keys * (work.depth + work.columns)
        # Rows that lie far apart crowd into few cache sets, and are fetched for each panel.
        passes = 2 if knobs["copy"] else ceil_div(vectors, knobs["vectors"])
        total = heads * (cycles + passes * data / L2_BYTES_PER_CYCLE)
        return self.on_threads(total, heads * self._parts)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        # Where the keys are the queries' own, a few of both take no time anyway.
        may_step = (
            not dims.is_fixed(self.workload.queries) and self.workload.keys != self.workload.queries
        )
        for steps in program.cases(may_step and buffers.sizes.workload.queries < FEWEST_IN_A_PANEL):
            if steps:
                attend_singly(program, buffers, self.workload, self.target)
            else:
                self._emit_panels(program, buffers, knobs)

    def _emit_panels(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, parts = buffers.sizes.workload, self._parts
        width = knobs["vectors"] * self.target.lanes
        panels = ceil_div(work.queries, width)
        with program.loop("job", math.prod(work.batch) * parts, parallel=True) as job:
            head, upcoming = (Head.of(program, buffers, n // parts) for n in (job, job + 1))
            if knobs["copy"]:
                head.keys = self._copy(program, head.keys, work.keys, work.depth)
                head.values = self._copy(program, head.values, work.keys, work.columns)
            first, end = (job % parts * panels // parts, (job % parts + 1) * panels // parts)
            with program.loop("panel", panels if parts == 1 else end - first) as place:
                for state in self._panels(program, work, knobs, program.let(first + place)):
                    state.load(head.queries)
                    for first_key, length in program.chunks("chunk", work.keys, knobs["chunk"]):
                        state.attend(head, first_key, length, upcoming)
                    state.store(head)

    def _panels(
        self, program: Program, work: Any, knobs: Knobs, panel: Index
    ) -> Iterator["_Panel"]:
        """One for each branch. Open queries that do not fill a panel go a vector at a time."""
        lanes = self.target.lanes
        width = knobs["vectors"] * lanes
        for count in program.lengths(panel, work.queries, width):
            if is_known(count):
                yield _Panel(self, program, work, knobs, panel * width, spans(count, lanes))
                continue
            with program.when(count >= width):
                yield _Panel(self, program, work, knobs, panel * width, spans(width, lanes))
            narrow = knobs | {"rows": _NARROW_ROWS, "vectors": 1}
            with program.when(count < width):
                for start, length in program.chunks("vector", count, lanes):
                    yield _Panel(self, program, work, narrow, panel * width + start, [(0, length)])

    @property
    def _parts(self) -> int:
        """The jobs that each head is cut into, so that all threads get as much."""
        threads = self.target.concurrency
        heads = dims.evaluate(dims.product(self.workload.batch), lambda _: 1)
        return 1 if heads >= 8 * threads else threads // math.gcd(threads, heads)

    def _product(self, rows: Index, depth: Index, columns: int, knobs: Knobs) -> Gemm:
        return Gemm(
            rows, depth, columns, knobs | {"prefetch": 0, "unroll": 2}, FLOAT32, self.target
        )

    def _copy(self, program: Program, matrix: Matrix, keys: Index, columns: int) -> Matrix:
        copy = Matrix(program.scratch("copy", keys * columns), 0, columns, 1)
        with program.loop("key", keys) as key:
            for column, lanes in program.pieces("vector", columns, self.target.lanes):
                copy.memory.store(copy.at(key, column), matrix.load(key, column, lanes))
        return copy


class _Panel:
    """The queries at work. Their scratch matrices are transposed: a row has a value for each."""

    def __init__(
        self,
        template: AttentionTemplate,
        program: Program,
        work: Any,
        knobs: Knobs,
        first: Index,
        vectors: Sequence[tuple[int, Index]],
    ) -> None:
        """`vectors` has the place and the count of each one's queries."""
        self._template, self._program, self._knobs = template, program, knobs
        self._work = work
        self._lanes = lanes = template.target.lanes
        self._first = first
        self._vectors = vectors
        self._width = width = len(self._vectors) * lanes
        self._queries = program.scratch("queries", ceil_div(work.depth, lanes) * lanes * width)
        self._scores = program.scratch("scores", knobs["chunk"] * width)
        self._results = program.scratch("results", work.columns * width)
        self._peaks = [Register(program, splat(LOWEST, lanes)) for _ in self._vectors]
        self._totals = [Register(program, splat(0, lanes)) for _ in self._vectors]
        with program.loop("clear", work.columns * len(self._vectors)) as vector:
            self._results.store(vector * lanes, splat(0, lanes))

    def load(self, queries: Matrix) -> None:
        for query, count, column, length in self._squares(self._work.depth):
            # Lanes beyond the last query repeat it.
            rows = [self._first + query + smaller(n, count - 1) for n in range(self._lanes)]
            square = [resized(queries.load(row, column, length), self._lanes) for row in rows]
            for n, vector in enumerate(transposed(self._program, square)):
                self._queries.store((column + n) * self._width + query, vector * self._work.scale)

    def attend(self, head: Head, first_key: Index, length: Index, upcoming: Head) -> None:
        keys, values = head.keys, head.values
        program, work, lanes, width = self._program, self._work, self._lanes, self._width
        maths = VectorMath(program.let)
        old_peaks = [program.let(peak.get()) for peak in self._peaks]

        def keep_score(key: Index, query: int, score: Expr) -> None:
            where = first_key + key, self._first + query, self._vectors[query // lanes][1]
            masks = [program.let(mask.load_some(*where, lanes)) for mask in head.masks]
            score = program.let(work.masked(maths.where, maths.tanh, score, masks))
            self._scores.store(key * width + query, score)
            peak = self._peaks[query // lanes]
            peak.set(tirx.Max(score, peak.get()))

        left = Left(keys.memory, lambda key: keys.at(first_key + key, 0), [(work.depth, 1)])
        self._multiply(left, length, work.depth, self._queries, keep_score)

        # What was summed before is relative to the old peak.
        peaks = [program.let(peak.get()) for peak in self._peaks]
        fading = [maths.exp_below_zero(a - b) for a, b in zip(old_peaks, peaks, strict=True)]
        sums = [Register(program, splat(0, lanes)) for _ in peaks]
        with program.loop("key", length) as key:
            self._prefetch(upcoming, first_key + key)
            for vector, (peak, total) in enumerate(zip(peaks, sums, strict=True)):
                at = key * width + vector * lanes
                power = maths.exp_below_zero(self._scores.load(at, lanes) - peak)
                self._scores.store(at, power)
                total.set(power + total.get())
        for total, factor, added in zip(self._totals, fading, sums, strict=True):
            total.set(total.get() * factor + added.get())

        def add_result(column: Index, query: int, added: Expr) -> None:
            at = column * width + query
            self._results.store(at, self._results.load(at, lanes) * fading[query // lanes] + added)

        walk = [(length, values.row_stride)]
        left = Left(values.memory, lambda column: values.at(first_key, column), walk)
        self._multiply(left, work.columns, length, self._scores, add_result)

    def store(self, head: Head) -> None:
        program, lanes, output = self._program, self._lanes, head.output
        totals = [program.let(total.get()) for total in self._totals]
        if self._work.zeroes_nan:
            self._weigh_by_zeros(head.values, totals)
            totals = [tirx.Select(total > 0.0, total, splat(1, lanes)) for total in totals]
        elif not is_known(self._work.keys):  # With none, the results are 0.
            totals = [tirx.Select(self._work.keys > 0, total, splat(1, lanes)) for total in totals]
        scales = [program.let(splat(1, lanes) / total) for total in totals]

        def result(column: Index, query: int) -> Expr:
            return self._results.load(column * self._width + query, lanes) * scales[query // lanes]

        for query, count, column, length in self._squares(self._work.columns):
            square = [result(column + min(n, length - 1), query) for n in range(lanes)]
            for n, vector in enumerate(transposed(program, square)):
                for _ in program.only_if(count > n):
                    at = output.at(self._first + query + n, column)
                    output.memory.store(at, resized(vector, length))

    def _weigh_by_zeros(self, values: Matrix, totals: list[Expr]) -> None:
        """For queries whose total is NaN. Where it is 0, all their weights were 0 already."""
        program, work, lanes = self._program, self._work, self._lanes
        has_nan = tirx.isnan(
            across_lanes(program, functools.reduce(operator.add, totals), operator.add)
        )
        with program.when(has_nan), program.loop("column", work.columns) as column:
            product = Register(program, splat(0, 1))
            with program.loop("key", work.keys) as key:
                value = program.let(values.load(key, column, 1))
                product.set(product.get() + (value - value))  # NaN unless it is finite.
            for vector, total in enumerate(totals):
                at = column * self._width + vector * lanes
                old, new = self._results.load(at, lanes), splat(product.get(), lanes)
                self._results.store(at, tirx.Select(tirx.isnan(total), new, old))

    def _prefetch(self, head: Head, step: Index) -> None:
        """A line of this panel's rows in the next head. They are too short for the CPU to guess."""
        lines = ceil_div(self._work.depth, CACHE_LINE)
        with self._program.when(as_index(step) < lines * self._width):
            row, column = self._first + step // lines, step % lines * CACHE_LINE
            for matrix in (head.queries, head.keys, head.values, head.output):
                matrix.memory.prefetch(matrix.at(row, column))

    def _squares(self, columns: int) -> Iterator[tuple[int, Index, Index, int]]:
        """Yields a square's first query, their count, its first column and their count."""
        for column, length in self._program.pieces("square", columns, self._lanes):
            for query, count in self._vectors:
                yield query, count, as_index(column), length

    def _multiply(self, left: Left, rows: Index, depth: Index, right: Memory, store: Store) -> None:
        product = self._template._product(rows, depth, self._width, self._knobs)
        GemmLoops(self._program, product).multiply_block(
            left, 0, Panel(right, 0, self._width), store
        )
