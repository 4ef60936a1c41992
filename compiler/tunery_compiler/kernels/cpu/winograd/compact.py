"""Winograd in float32, for 3x3 convolutions of few pixels. It transforms weights in registers.

Stored transforms are two to four times as large as the weights, and such a layer only waits for
them. A tile sums one row of positions, for a few patches and one vector of filters.
"""

import itertools
from collections.abc import Iterator

from tvm import tirx

from tunery.arrays import Array
from tunery_compiler.kernels.bandwidth import MEMORY_BYTES_PER_CYCLE
from tunery_compiler.kernels.cpu.winograd.fallback import GuardedLoops, plain_filters, plain_taps
from tunery_compiler.kernels.cpu.winograd.loops import patches_of
from tunery_compiler.kernels.cpu.winograd.matrices import KERNEL, POINTS, evaluation, times
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Register,
    as_index,
    ceil_div,
    equal,
    lanes_of,
    splat,
)
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.dims import is_fixed

_OUTPUTS, _MOST_PATCHES = 4, 9
_CHUNKS = (64, 32)  # Channels. Their weights stay in the L1 cache for all the tiles.
_SPARE_REGISTERS = 4  # For the taps.
_CYCLES_PER_SUM, _CYCLES_PER_ROW = 0.8, 8  # Each multiplication has a load of its own.


class _Loops(GuardedLoops):
    """There is one block. Its transformed inputs lie chunk by chunk."""

    @property
    def _most_patches(self) -> int:
        return int(self._product.knobs["rows"] * self._product.tiles)

    @property
    def _pitch(self) -> int:
        return self._product.knobs["chunk"]

    def _input_at(self, chunk: Index, position: Index, place: Index) -> Index:
        return (chunk * self._positions + position) * self._input_stride + place * self._pitch

    def _transformed(self, first: Index, count: Index) -> Memory:
        """The last patch fills the last tile. The weights' denominators are applied here, once."""
        program, chunk = self._program, self._pitch
        inputs = program.scratch("inputs", self._input_at(self._conv.channels // chunk, 0, 0))
        pairs = itertools.product(self._transforms.denominators, repeat=2)
        factors = [float(1 / (down * across)) for down, across in pairs]
        with program.loop("patch", self._most_patches, parallel=True) as place:
            for channel, square in self._transform_input(tirx.min(as_index(place), count - 1)):
                at = program.let(self._input_at(channel // chunk, 0, place) + channel % chunk)
                for position, value in enumerate(itertools.chain(*square)):
                    scaled = value * splat(factors[position], lanes_of(value))
                    inputs.store(at + position * self._input_stride, scaled)
        return inputs

    def _multiply(
        self, inputs: Memory, block: Index, panel: Index, columns: int, sums: Memory
    ) -> None:
        program, side, lanes = self._program, self._side, self._lanes
        rows = self._product.knobs["rows"]
        with (
            program.loop("chunk", self._conv.channels // self._pitch) as chunk,
            program.loop("tile", self._product.tiles) as tile,
            program.loop("row", side) as row,
        ):
            at = program.let(row * side * self._sum_stride + tile * rows * lanes)
            places = {
                (x, n): at + x * self._sum_stride + n * lanes
                for x, n in itertools.product(range(side), range(rows))
            }
            totals = {each: Register(program, splat(0, lanes)) for each in places}
            for _ in program.only_if(chunk > 0):
                for each, total in totals.items():
                    total.set(sums.load(places[each], lanes))
            start = program.let(self._input_at(chunk, row * side, tile * rows))
            for channel, weights in self._steps(panel, chunk, tile, row):
                for (x, n), total in totals.items():
                    value = inputs.load(start + channel + self._input_at(0, x, n))
                    total.set(splat(value, lanes) * weights[x] + total.get())
            for each, total in totals.items():
                sums.store(places[each], total.get())

    def _steps(
        self, panel: Index, chunk: Index, tile: Index, row: Index
    ) -> Iterator[tuple[Index, list[Expr]]]:
        """Loop over a chunk's channels, yielding each with its weights at one row of positions."""
        program, conv, side, lanes = self._program, self._conv, self._side, self._lanes
        (weights,), size = self._buffers.constants, KERNEL**2 * lanes
        # Each row of each tile fetches its share of the next chunk.
        share = ceil_div(size, side * self._product.tiles)
        ahead = (panel * conv.channels + (chunk + 1) * self._pitch) * size
        ahead = program.let(ahead + (tile * side + row) * self._pitch * share)
        point = splat(0, 1)
        for number in range(1, side - 1):
            point = tirx.Select(equal(row, number), splat(float(POINTS[number]), 1), point)
        point = program.let(splat(point, lanes))
        # Down, a filter's values at 0 and at infinity are its ends.
        kinds = {0: equal(row, 0), -1: equal(row, side - 1), None: (row > 0) & (row < side - 1)}
        for end, holds in kinds.items():
            with program.when(holds), program.loop("channel", self._pitch) as channel:
                for line in range(0, share, CACHE_LINE):
                    weights.prefetch(ahead + channel * share + line)
                taps = plain_taps(
                    weights, 0, conv, panel * lanes, chunk * self._pitch + channel, lanes
                )
                values = [
                    (down[2] * point + down[1]) * point + down[0] if end is None else down[end]
                    for down in (taps[x::KERNEL] for x in range(KERNEL))
                ]
                yield channel, times(program, evaluation(side, KERNEL), values)

    def _filters(self, start: Index, width: Index, column: Index, channel: Index) -> list[Expr]:
        (weights,) = self._buffers.constants
        return plain_taps(weights, 0, self._conv, start, channel, self._lanes)


class CompactWinogradTemplate(WinogradTemplate):
    name = "compact_winograd"
    version = 1
    loops, microkernel = _Loops, FLOAT32
    output_sizes = (_OUTPUTS,)

    @staticmethod
    def accepts(workload: Workload) -> bool:
        if not (isinstance(workload, Conv) and WinogradTemplate.accepts(workload)):
            return False
        patches = patches_of(workload, _OUTPUTS)
        return (
            is_fixed(patches) and patches <= _MOST_PATCHES and workload.channels % _CHUNKS[-1] == 0
        )

    def space(self) -> Space:
        def rows(knobs: Knobs) -> list[int]:
            most = (self.target.registers - _SPARE_REGISTERS) // (knobs["outputs"] + KERNEL - 1)
            return [ceil_div(self._patches(knobs), ceil_div(self._patches(knobs), most))]

        return Grid(
            Knob("outputs", self.output_sizes),
            Knob("rows", rows, given=["outputs"]),
            Knob("vectors", (1,)),
            Knob("block", lambda k: [ceil_div(self._patches(k), k["rows"])], ["outputs", "rows"]),
            Knob("chunk", [size for size in _CHUNKS if self.workload.channels % size == 0]),
        )

    def cycles(self, product: Gemm, side: int) -> float:
        conv, rows = self.workload, product.knobs["rows"]
        per_tile = side * (side * rows * _CYCLES_PER_SUM + _CYCLES_PER_ROW)
        products = conv.channels * product.panels * product.tiles * per_tile
        fetching = 4 * KERNEL**2 * product.layout.size / MEMORY_BYTES_PER_CYCLE
        return (
            max(products, fetching)
            + 0.2 * min(products, fetching)
            + self.transform_cycles(product, side)
        )

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        return plain_filters(weights, self.target.lanes)
