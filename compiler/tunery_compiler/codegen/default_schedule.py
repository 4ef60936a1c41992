"""Loops for every kernel that has no template: vectorised, or DLight's on a GPU.

They are written directly, since TVM's schedules give up vectors where lanes do not divide a loop.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.s_tir import dlight

from tunery_compiler.codegen.gpu_rules import by_rules
from tunery_compiler.codegen.loop_nest import Loop, LoopNest
from tunery_compiler.target import Target
from tunery_compiler.tir.functions import ON_GPU, SCHEDULED
from tunery_compiler.tir.program import Expr, Index, Memory, Program, as_index, is_known

_LEAST_PARALLEL_WORK = 16_384  # Elements. Below it, waking the other threads costs more.
_FEWEST_LANES = 4
_CHAINS = 4  # Vectors that a reduction adds to by turns, so that no step waits for the last.
_REDUCED_IN_VECTORS = ("float32", "float64", "int32", "int64")


def schedule_by_default(function: Any, target: Target) -> Any:
    if SCHEDULED not in function.attrs:  # It is written as it shall run.
        return function
    if ON_GPU in function.attrs:
        # Threads that share a sum pass values to each other, which not every type allows.
        is_float = str(function.params[-1].dtype) in ("float32", "float64")
        return by_rules(function, [dlight.gpu.Reduction()] if is_float else [], target)
    return function.with_body(_Schedule(LoopNest.of(function), target).body())


class _Schedule:
    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest, self._target = nest, target
        self._program = Program(threaded=target.threads > 1)
        self._along_rows = nest.reduces_rows(_FEWEST_LANES)

    def body(self) -> Any:
        nest, lanes = self._nest, self._lanes()
        work = math.prod(loop.extent for loop in (*nest.spatial, *nest.reduced))
        is_large = self._target.threads > 1 and work >= _LEAST_PARALLEL_WORK
        plain, conditions = nest, list[Expr]()
        if lanes > 1 and not self._along_rows:
            plain, conditions = nest.without_broadcasts(last := nest.spatial[-1])
            conditions += [] if is_known(last.extent) else [last.extent >= lanes]
        for has_vectors in self._program.cases(tirx.all(*conditions) if conditions else True):
            for parallel in self._program.cases(is_large):
                if self._along_rows:
                    self._rows(lanes, parallel)
                elif has_vectors:
                    self._columns(plain, lanes, parallel)
                else:
                    self._columns(nest, 1, parallel)
        return self._program.body()

    def _lanes(self) -> int:
        """1 leaves the innermost loop to LLVM's vectoriser."""
        nest, lanes = self._nest, self._target.lanes
        loops = nest.reduced if self._along_rows else nest.spatial
        dtypes = _REDUCED_IN_VECTORS if nest.reduced else ("float32",)
        if not loops or nest.dtype not in dtypes or nest.is_irregular(loops[-1]):
            return 1
        if not isinstance(extent := loops[-1].extent, int):
            return lanes * (2 if self._along_rows else 1)
        if nest.reduced:
            lanes *= _CHAINS // 2 if "64" in nest.dtype else _CHAINS
        while lanes > extent or (lanes > self._target.lanes and 4 * (extent % lanes) > extent):
            lanes //= 2
        return lanes if lanes >= _FEWEST_LANES else 1

    def _columns(self, nest: LoopNest, lanes: int, parallel: bool) -> None:
        """Each lane has a result of its own. The last vector may overlap the one before it."""
        program = self._program
        extents = [loop.extent for loop in nest.spatial]
        pieces = [*extents[:-1], *((extent + lanes - 1) // lanes for extent in extents[-1:])]
        with self._each(pieces, parallel) as index:
            first = index[-1] * lanes if index else 0
            if lanes > 1 and not (isinstance(extents[-1], int) and extents[-1] % lanes == 0):
                first = tirx.min(as_index(first), as_index(extents[-1] - lanes))

            def place(lane: Index) -> list[Index]:
                return [*index[:-1], first + lane] if index else []

            if not nest.reduced:
                with program.vectorised(lanes) as lane:
                    program.add(nest.store(place(lane), nest.term(place(lane))))
                return
            totals = self._totals(lanes)
            with self._each(_extents(nest.reduced)) as steps, program.vectorised(lanes) as lane:
                totals.store(lane, nest.join(totals.load(lane), nest.term([*place(lane), *steps])))
            with program.vectorised(lanes) as lane:
                program.add(nest.store(place(lane), totals.load(lane)))

    def _rows(self, lanes: int, parallel: bool) -> None:
        """Each lane reduces its share of a row, and then the lanes are joined."""
        nest, program = self._nest, self._program
        *outer, length = _extents(nest.reduced)
        with self._each(_extents(nest.spatial), parallel) as index:
            totals, rest = self._totals(lanes), self._totals(1)

            def add(to: Memory, lane: Index, value: Expr) -> None:
                to.store(lane, nest.join(to.load(lane), value))

            with self._each(outer) as steps:
                done: Index = 0
                for width in sorted({lanes, min(lanes, _FEWEST_LANES), 1}, reverse=True):
                    count = program.let((length - done) // width)
                    if isinstance(count, int) and count == 0:
                        continue
                    with program.loop("piece", count) as piece, program.vectorised(width) as lane:
                        term = nest.term([*index, *steps, done + piece * width + lane])
                        add(totals if width > 1 else rest, lane, term)
                    done += count * width
            half = lanes
            while half := half // 2:
                with program.vectorised(half) as lane:
                    add(totals, lane, totals.load(half + lane))
            program.add(nest.store(index, nest.join(totals.load(0), rest.load(0))))

    def _totals(self, lanes: int) -> Memory:
        totals = self._program.scratch("totals", lanes, self._nest.dtype)
        with self._program.vectorised(lanes) as lane:
            totals.store(lane, self._nest.start)
        return totals

    @contextlib.contextmanager
    def _each(self, extents: Sequence[Index], parallel: bool = False) -> Iterator[list[Index]]:
        program, index = self._program, list[Index]()
        with contextlib.ExitStack() as loops:
            if parallel and len(extents) > 2:  # The first alone may be a batch of 1.
                first, second, *extents = extents
                job = loops.enter_context(program.loop("job", first * second, parallel=True))
                outer = program.let(tirx.truncdiv(job, as_index(second)))
                index += [outer, program.let(job - outer * second)]
            for extent in extents:
                index.append(loops.enter_context(program.loop("n", extent, parallel and not index)))
            yield index


def _extents(loops: Sequence[Loop]) -> list[Index]:
    return [loop.extent for loop in loops]
