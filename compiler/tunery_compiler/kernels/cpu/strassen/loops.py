"""The loops of Strassen's algorithm."""

import math

from tvm import tirx

from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import across_lanes, magnitude_bits
from tunery_compiler.tir.program import (
    CACHE_LINE,
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    reinterpreted,
    smaller,
    splat,
)

PRODUCTS = 7
_EXPONENT, _ONE = 0xFF << 23, 127 << 23  # In a float's bits.


class StrassenLoops:
    """The constants are a flag's line, the sizes of the rows and of the columns, and the panels."""

    def __init__(self, program: Program, buffers: Buffers, product: Gemm) -> None:
        self._program, self._buffers, self._product = program, buffers, product
        self._dense, self._knobs, self._lanes = buffers.sizes.workload, product.knobs, product.lanes
        self._depth_sizes = buffers.constants[0].after(CACHE_LINE)
        self._column_sizes = self._depth_sizes.after(self._dense.depth)
        self._panels = self._column_sizes.after(self._dense.columns)
        self._group = product.knobs["group"]
        # The extra line keeps the seven out of a single cache set.
        self._left_stride = product.block_rows * product.depth + CACHE_LINE
        self._sum_stride = product.block_rows * self._group * product.panel_columns + CACHE_LINE

    def emit(self) -> None:
        program, product = self._program, self._product
        shares_blocks = product.blocks % product.target.concurrency == 0
        with (
            program.loop("block", product.blocks, parallel=shares_blocks) as block,
            program.loop("slice", self._knobs["slices"]) as part,
        ):
            first, count = product.rows_of(block)
            left = program.scratch("left", PRODUCTS * self._left_stride)
            sizes = program.scratch("sizes", 2 * product.block_rows)
            with program.loop("pair", count, parallel=not shares_blocks) as place:
                self._add_up_left(first + place, place, part, left, sizes)
            groups = product.panels // self._group
            with program.loop("group", groups, parallel=not shares_blocks) as group:
                panels = self._panels.after(
                    program.let((part * groups + group) * PRODUCTS * self._group * self._panel_size)
                )
                sums = self._multiply(left, block, panels)
                with program.loop("pair", count) as place:
                    self._add_up_results(first + place, place, part, group, sums, sizes, panels)

    @property
    def _panel_size(self) -> int:
        return int(self._product.depth * self._product.panel_columns)

    def _input(self, row: Index, step: Index, lanes: int) -> Expr:
        at = smaller(row, self._dense.rows - 1) * self._dense.depth + step
        return self._buffers.inputs[0].load(at, lanes) * self._depth_sizes.load(step, lanes)

    def _add_up_left(
        self, pair: Index, place: Index, part: Index, left: Memory, sizes: Memory
    ) -> None:
        """A row that is not finite counts as zeros, and its size is its largest value."""
        program, lanes, depth = self._program, self._lanes, self._product.depth
        start, scales = part * 2 * depth, []
        peaks = [Register(program, splat(0, lanes, "int32")) for _ in range(2)]
        with program.loop("vector", 2 * depth // lanes) as vector:
            for n, peak in enumerate(peaks):
                values = self._input(2 * pair + n, start + vector * lanes, lanes)
                peak.set(tirx.Max(peak.get(), magnitude_bits(values)))
        for n, peak in enumerate(peaks):
            bits = across_lanes(program, peak.get(), tirx.Max)
            power = program.let(
                tirx.max(tirx.min(tirx.bitwise_and(bits, _EXPONENT), 253 << 23), 1 << 23)
            )
            is_usual = tirx.all(bits > 0, bits < _EXPONENT)
            sizes.store(2 * place + n, reinterpreted("float32", tirx.Select(is_usual, power, bits)))
            scales.append(
                (
                    program.let(is_usual),
                    program.let(splat(reinterpreted("float32", 2 * _ONE - power), lanes)),
                )
            )
        with program.loop("vector", depth // lanes) as vector:
            a, b, c, d = (
                program.let(
                    tirx.Select(
                        is_usual,
                        self._input(2 * pair + n, start + half * depth + vector * lanes, lanes)
                        * scale,
                        splat(0, lanes),
                    )
                )
                for n, (is_usual, scale) in enumerate(scales)
                for half in range(2)
            )
            for n, value in enumerate((a + d, c + d, a, d, a + b, c - a, b - d)):
                left.store(n * self._left_stride + place * depth + vector * lanes, value)

    def _multiply(self, left: Memory, block: Index, panels: Memory) -> Memory:
        program, product, group = self._program, self._product, self._group
        (first, _), depth, width = product.rows_of(block), product.depth, product.panel_columns
        sums = program.scratch("sums", PRODUCTS * self._sum_stride)
        with program.loop("product", PRODUCTS) as n, program.loop("panel", group) as panel:
            GemmLoops(program, product).multiply_block(
                Left(left, lambda row: n * self._left_stride + (row - first) * depth, [(depth, 1)]),
                block,
                Panel(panels, (n * group + panel) * self._panel_size, width),
                lambda row, column, total: sums.store(
                    n * self._sum_stride + ((row - first) * group + panel) * width + column, total
                ),
            )
        return sums

    def _add_up_results(
        self,
        pair: Index,
        place: Index,
        part: Index,
        group: Index,
        sums: Memory,
        sizes: Memory,
        panels: Memory,
    ) -> None:
        program, lanes, width = self._program, self._lanes, self._product.panel_columns
        output, own = (
            self._buffers.output,
            [program.let(sizes.load(2 * place + n)) for n in range(2)],
        )
        with program.loop("panel", self._group) as panel:
            first = program.let((group * self._group + panel) * 2 * width)
            for n in range(2):
                output.prefetch(2 * pair + n + 8, first, 2 * width)
            with program.loop("vector", width // lanes) as vector:
                at = (place * self._group + panel) * width + vector * lanes
                p, q, r, s, t, u, v = (
                    program.let(sums.load(n * self._sum_stride + at, lanes))
                    for n in range(PRODUCTS)
                )
                for n, halves in enumerate([(p + s - t + v, r + t), (q + s, p - q + r + u)]):
                    row, totals = (
                        2 * pair + n,
                        [Register(program, each * own[n]) for each in halves],
                    )
                    for _ in program.only_if(
                        n == 0 or self._dense.rows % 2 == 0 or row < self._dense.rows
                    ):
                        with program.when(tirx.EQ(own[n], splat(math.inf, 1))):
                            weights = panels.after(panel * self._panel_size + vector * lanes)
                            self._sum_plainly(row, part, weights, totals)
                        columns = [first + half * width + vector * lanes for half in range(2)]
                        vectors = [
                            (row, column, total.get() * self._column_sizes.load(column, lanes))
                            for column, total in zip(columns, totals, strict=True)
                        ]
                        output.add(vectors, part, self._knobs["slices"])

    def _sum_plainly(self, row: Index, part: Index, panels: Memory, totals: list[Register]) -> None:
        """For a row with an infinity, whose results depend on the signs of single weights."""
        program, lanes, depth = self._program, self._lanes, self._product.depth
        for total in totals:
            total.set(splat(0, lanes))
        with program.loop("step", depth) as step:
            at = step * self._product.panel_columns
            a, b_less_d, c_less_a, d = (
                program.let(panels.load(n * self._group * self._panel_size + at, lanes))
                for n in range(1, 5)
            )
            for half, weights in enumerate([(a, b_less_d + d), (c_less_a + a, d)]):
                value = splat(
                    self._input(row, as_index((2 * part + half) * depth + step), 1), lanes
                )
                for total, weight in zip(totals, weights, strict=True):
                    total.set(value * weight + total.get())
