"""A matrix times weights in blocks of 4 or 8 bits, which are unpacked in registers.

A panel lies in memory block by block: the steps of all its columns, their scales, and any zero
points. So a single row, which only waits for memory, reads one stream from start to end.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import MEMORY_BYTES_PER_CYCLE
from tunery_compiler.kernels.gemm.block_scales import ScaledBlocks
from tunery_compiler.kernels.micro import microkernel_for_blocks
from tunery_compiler.kernels.micro.conversions import BFLOAT16_BITS, converted, widened
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers, ProgramTemplate, Tile
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    cast,
    ceil_div,
    is_known,
    itemsize,
    reinterpreted,
    smaller,
    spans,
    splat,
)
from tunery_compiler.workloads import BlockDense, Workload, dims
from tunery_compiler.workloads.blocks import packed, unpacked
from tunery_compiler.workloads.dtypes import BYTE

_AHEAD_BYTES = 4096
_MOST_ROWS, _MIDDLE_ROWS = 12, 3
_TILES_AT_ONCE = 24  # Their rows stay in the cache while all panels pass.
_STRETCH = 32  # Of the depth, written out. Its products with 4 bits can be summed in 16.
_SUMS_IN_FLIGHT = 8


class BlockDenseTemplate(ProgramTemplate[BlockDense]):
    name = "block_dense"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, BlockDense)

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        work = self.workload
        return microkernel_for_blocks(work.bits, self.target) if work.rounds else FLOAT32

    @property
    def cpu_features(self) -> tuple[str, ...]:
        return self.microkernel.features

    def space(self) -> Space:
        work, lanes = self.workload, self.microkernel.lanes_on(self.target)

        def heights(knobs: Knobs) -> range:
            # The float sums of a product of integers may wait in memory while a block is summed.
            most = (self.target.registers - 3) // knobs["vectors"] - 2
            most = int(min(most, _MOST_ROWS, dims.greatest(work.rows)))
            return range(max(most // 3, 1), most + 1)

        widths = range(1, min(ceil_div(work.columns, lanes), 4) + 1)
        return Grid(Knob("vectors", widths), Knob("rows", heights, given=["vectors"]))

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"])

    def estimate(self, knobs: Knobs) -> float:
        work, micro, vectors = self.workload, self.microkernel, knobs["vectors"]
        steps = work.block / micro.depth_step

        def block_cycles(height: int) -> float:
            sums = height * vectors
            step = max(sums / micro.steps_per_cycle, micro.latency / 2) + 0.15 * height
            if not work.rounds:
                return steps * (step + vectors)
            spilled = max(2 * sums + 2 * vectors + 2 - self.target.registers, 0)
            return steps * (step + vectors / 2) + 1.25 * sums + spilled

        left = dims.typical(work.rows)
        if dims.is_fixed(work.rows):
            cycles = sum(block_cycles(height) for _, height in spans(left, knobs["rows"]))
        else:  # Any size near the typical one has a tail.
            cycles = left / knobs["rows"] * block_cycles(knobs["rows"]) + block_cycles(1)
        panels = ceil_div(work.columns, vectors * micro.lanes_on(self.target))
        fetching = work.columns * work.record.itemsize / MEMORY_BYTES_PER_CYCLE
        return self.on_threads(work.blocks * (panels * cycles + fetching / 2), panels)

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        work, micro = self.workload, self.microkernel
        width = knobs["vectors"] * micro.lanes_on(self.target)
        records = np.pad(weights, [(0, -work.columns % width), (0, 0)]).view(work.record)
        # By panel, block and column.
        records = records.reshape(-1, width, work.blocks).swapaxes(1, 2)
        steps = unpacked(records["steps"], work.bits)
        # A byte's halves belong to two steps of the microkernel, one after the other.
        steps = steps.reshape(*records.shape, -1, 8 // work.bits, micro.depth_step).swapaxes(-1, -2)
        parts = [packed(steps, work.bits).swapaxes(2, 3), records["scale"]]
        parts += [records["zero"]] if work.zeros else []
        flat = (np.ascontiguousarray(each).reshape(*records.shape[:2], -1) for each in parts)
        return np.concatenate([each.view(BYTE) for each in flat], axis=-1)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        work, micro = buffers.sizes.workload, self.microkernel
        lanes = micro.lanes_on(self.target)
        width, at_once = knobs["vectors"] * lanes, knobs["rows"] * _TILES_AT_ONCE
        panels = ceil_div(work.columns, width)
        left = _left_side(program, buffers.inputs[0], work, micro, self.target)
        with program.loop("job", ceil_div(work.rows, at_once) * panels, parallel=True) as job:
            first, panel = program.let(job // panels * at_once), program.let(job % panels)
            count = program.let(smaller(work.rows - first, at_once))
            at = panel * work.blocks * width * work.record.itemsize
            loops = _Loops(program, work, micro, lanes, knobs["vectors"], buffers.constants[0], at)
            for row, height in _tiles(program, work.rows, first, count, knobs["rows"]):
                if isinstance(left, ScaledBlocks):
                    sums = loops.of_integers(left, row, height)
                else:
                    sums = loops.of_floats(left, row, height)
                for columns in program.lengths(panel, work.columns, width):
                    for n, totals in enumerate(sums):
                        for (at, size), total in zip(spans(columns, lanes), totals, strict=False):
                            buffers.output.store(row + n, panel * width + at, resized(total, size))


def _left_side(
    program: Program, rows: Memory, work: Any, micro: Microkernel, target: Target
) -> Memory | ScaledBlocks:
    """In whole blocks."""
    if (depth := work.blocks * work.block) != work.depth:
        given, rows = rows, program.scratch("padded", work.rows * depth)
        with program.loop("row", work.rows) as row:
            for at, lanes in program.pieces("vector", work.block, target.lanes):
                rows.store((row + 1) * depth - work.block + at, splat(0, lanes))
            for at, lanes in program.pieces("vector", work.depth, target.lanes):
                rows.store(row * depth + at, given.load(row * work.depth + at, lanes))
    if not work.rounds:
        return rows
    return ScaledBlocks(program, rows, work.rows * work.blocks, work.block, micro.right, target)


def _tiles(
    program: Program, rows: Index, first: Index, count: Index, height: int
) -> Iterator[tuple[Index, int]]:
    """Loop over `count` of the rows, yielding a tile's first row and its height."""
    if is_known(rows):
        heights = [height] * (rows >= height) + [rows % height] * (rows % height > 0)
    else:
        heights = sorted({height, *[_MIDDLE_ROWS] * (height >= 2 * _MIDDLE_ROWS), 1}, reverse=True)
    for each in heights:
        tiles = program.let(count // each)
        with program.loop("tile", tiles) as tile:
            yield program.let(first + tile * each), each
        first, count = program.let(first + tiles * each), program.let(count - tiles * each)


@dataclass
class _Loops:
    """Those along one panel. They give a tile's sums, by row and vector."""

    program: Program
    work: Any
    micro: Microkernel
    lanes: int
    vectors: int
    weights: Memory
    start: Index

    def of_floats(self, left: Memory, row: Index, height: int) -> list[list[Expr]]:
        program, work, lanes = self.program, self.work, self.lanes
        chains = [self._sums(height) for _ in range(self._chains(height))]
        with program.loop("block", work.blocks) as block:
            scales, zeros = self._settings(block)
            zeros = [program.let(cast("float32", each)) for each in zeros]
            for stretch in self._stretches(block, 2 * len(chains)):
                for n, (depth, steps) in enumerate(stretch):
                    weights = [
                        program.let((cast("float32", step) - zero) * scale)
                        for step, zero, scale in zip(steps, zeros, scales, strict=True)
                    ]
                    for own, sums in enumerate(chains[n % len(chains)]):
                        at = ((row + own) * work.blocks + block) * work.block + depth
                        value = program.let(splat(left.load(at), lanes))
                        for weight, total in zip(weights, sums, strict=True):
                            total.set(value * weight + total.get())
        return [
            [
                program.let(functools.reduce(operator.add, (part.get() for part in parts)))
                for parts in zip(*of_row, strict=True)
            ]
            for of_row in zip(*chains, strict=True)
        ]

    def of_integers(self, left: ScaledBlocks, row: Index, height: int) -> list[list[Expr]]:
        """The weights are the microkernel's left side, which is the unsigned one."""
        program, work, micro, lanes = self.program, self.work, self.micro, self.lanes
        totals = self._sums(height)
        with program.loop("block", work.blocks) as block:
            places = [program.let((row + n) * work.blocks + block) for n in range(height)]
            scales, zeros = self._settings(block)
            shift = 128 if micro.left == "int8" and work.bits == 8 else 0
            offsets = [program.let(shift - cast("int32", each)) for each in zeros]
            sums = [
                [
                    Register(
                        program,
                        splat(left.sums.load(place), lanes) * offset
                        if work.zeros
                        else splat(left.sums.load(place) * (shift - 2 ** (work.bits - 1)), lanes),
                    )
                    for offset in offsets
                ]
                for place in places
            ]
            for stretch in self._stretches(block, _STRETCH):
                self._add_stretch(stretch, left.bytes, places, sums)
            for place, row_sums, row_totals in zip(places, sums, totals, strict=True):
                factor = program.let(splat(left.scales.load(place), lanes))
                for scale, part, total in zip(scales, row_sums, row_totals, strict=True):
                    total.set(cast("float32", part.get()) * factor * scale + total.get())
        return [[total.get() for total in each] for each in totals]

    def _add_stretch(
        self,
        stretch: Iterator[tuple[Index, list[Expr]]],
        left: Memory,
        places: list[Index],
        sums: list[list[Register]],
    ) -> None:
        program, micro, height = self.program, self.micro, len(places)
        add: Callable[..., Expr] = functools.partial(micro.multiply_add, program)
        if words := micro.in_words:
            add, chains, join = words.multiply_add, [self._sums(height, "int16", 2)], words.widen
        else:
            others = (self._sums(height, "int32") for _ in range(self._chains(height) - 1))
            chains, join = [sums, *others], operator.add
        convert = converted if self.work.bits == 8 else cast
        for n, (depth, steps) in enumerate(stretch):
            weights = [program.let(convert(micro.left, each)) for each in steps]
            for place, parts in zip(places, chains[n % len(chains)], strict=True):
                values = left.load(place * self.work.block + depth, micro.depth_step)
                values = program.let(micro.broadcast([values], self.lanes))
                for weight, part in zip(weights, parts, strict=True):
                    part.set(add(weight, values, part.get()))
        for chain in (each for each in chains if each is not sums):
            for part, total in zip(itertools.chain(*chain), itertools.chain(*sums), strict=True):
                total.set(join(part.get(), total.get()))

    def _chains(self, height: int) -> int:
        """A small tile keeps several parts of each sum, so as not to wait for the last step."""
        return max(_SUMS_IN_FLIGHT // (height * self.vectors), 1)

    def _sums(self, height: int, dtype: str = "float32", each: int = 1) -> list[list[Register]]:
        zero = splat(0, each * self.lanes, dtype)
        return [[Register(self.program, zero) for _ in range(self.vectors)] for _ in range(height)]

    def _at(self, block: Index, offset: int = 0) -> Index:
        """`offset` is one in a record."""
        return self.start + (block * self.work.record.itemsize + offset) * self.vectors * self.lanes

    def _settings(self, block: Index) -> tuple[list[Expr], list[Expr]]:
        """The scales and the zero points of each vector."""
        work, lanes = self.work, self.lanes
        ahead = self.program.let(self._at(block) + _AHEAD_BYTES)
        self.weights.prefetch_span(ahead, work.record.itemsize * self.vectors * lanes)

        def field(name: str, dtype: str) -> Iterator[Expr]:
            at, size = self._at(block, work.record.fields[name][1]), lanes * itemsize(dtype)
            loaded = (self.weights.load(at + n * size, size) for n in range(self.vectors))
            return (reinterpreted(dtype, each) for each in loaded)

        scales = field("scale", BFLOAT16_BITS if work.scales == "bfloat16" else work.scales)
        middle = [splat(2 ** (work.bits - 1), lanes, "int32")] * self.vectors
        zeros = list(field("zero", work.zeros)) if work.zeros else middle
        return [self.program.let(widened("float32", each)) for each in scales], zeros

    def _stretches(self, block: Index, length: int) -> Iterator[Iterator[tuple[Index, list[Expr]]]]:
        """Loop over a block. A stretch yields its steps: the depth, and each vector's weights."""
        program, work, step = self.program, self.work, self.micro.depth_step
        size, halves = self.lanes * step, 8 // work.bits

        def steps(first: Index, count: int) -> Iterator[tuple[Index, list[Expr]]]:
            start = program.let(self._at(block) + first // halves * self.vectors * self.lanes)
            for depth in range(0, count, step * halves):
                at = start + depth // halves * self.vectors * self.lanes
                loaded = (self.weights.load(at + n * size, size) for n in range(self.vectors))
                held = [
                    program.let(each if work.rounds else cast("int32", each)) for each in loaded
                ]
                if halves == 1:
                    yield first + depth, held
                    continue
                low, shift = (splat(n, size, BYTE if work.rounds else "int32") for n in (15, 4))
                yield first + depth, [tirx.bitwise_and(each, low) for each in held]
                yield first + depth + step, [each >> shift for each in held]

        for first, count in program.pieces("stretch", work.block, length):
            yield steps(first, count)
