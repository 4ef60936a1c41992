"""How a product is cut into tiles, blocks and panels, and the knobs that choose that."""

import copy
import math
from collections.abc import Callable, Sequence

from tunery_compiler.kernels.gemm.packing import PackedLayout
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knob, Knobs
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Index, as_index, cast, ceil_div, is_known, smaller, splat
from tunery_compiler.workloads.dims import Dim, is_fixed, typical

_MOST_ROWS, _MOST_VECTORS = 14, 8
_OPEN_BLOCKS = (4, 16, 64, 2)  # Of those with equal estimates, the first is the default.
_EVEN_SHARE = 8  # With so many panels for each thread, one more or less hardly matters.

PREFETCH, UNROLL = Knob("prefetch", (0, 1)), Knob("unroll", (1, 4))


class Gemm:
    """A product's sizes, with its knobs and its microkernel. With no knob `block`, it has one.

    An open size is given as an `Index` to write the loops, and as a `Dim` to estimate their time.
    """

    def __init__(
        self,
        rows: Index,
        depth: Index,
        columns: Index,
        knobs: Knobs,
        microkernel: Microkernel,
        target: Target,
        runs: int = 1,
        shares_blocks: bool | None = None,
        takes_steps: bool = False,
    ) -> None:
        """Threads share out blocks or panels: unless `shares_blocks` says, whichever is fairer."""
        self.has_open_rows, self.takes_steps = not is_known(rows), takes_steps
        self.rows: Index = typical(rows)
        self.depth: Index = typical(depth)
        self.columns: Index = typical(columns)
        self.knobs, self.microkernel, self.target = knobs, microkernel, target
        self.lanes = lanes = microkernel.lanes_on(target)
        self.layout = PackedLayout(
            self.depth, self.columns, knobs["vectors"], lanes, microkernel.depth_step, runs
        )
        self.panel_columns, self.panels = self.layout.panel_columns, self.layout.panels
        self.tiles = ceil_div(self.rows, knobs["rows"])
        self.blocks: Index = 1
        self.block_tiles: Index = knobs.get("block", self.tiles)
        if "block" in knobs:
            self.blocks = ceil_div(self.tiles, knobs["block"])
        if "block" in knobs and self.has_open_rows:  # The knob is a limit, and blocks are even.
            threads = target.concurrency
            if shares_blocks is None:
                shares_blocks = self.panels % threads > 0 and self.panels < _EVEN_SHARE * threads
            if shares_blocks:
                self.blocks = ceil_div(self.blocks, threads) * threads
            self.block_tiles = ceil_div(self.tiles, self.blocks)
        self.block_rows = smaller(self.rows, knobs["rows"] * self.block_tiles)

    def with_depth(self, depth: Index) -> "Gemm":
        """The same rows and columns."""
        other, lanes, step = copy.copy(self), self.lanes, self.microkernel.depth_step
        other.depth = depth
        other.layout = PackedLayout(depth, self.columns, self.knobs["vectors"], lanes, step, 1)
        return other

    @property
    def short_rows(self) -> int:
        """Of the tiles that finish open rows. Fewer would wait for their sums, or for the panel."""
        micro = self.microkernel
        sums = math.ceil(micro.latency * micro.steps_per_cycle)
        return min(
            max(math.ceil(sums / self.knobs["vectors"]), self.lanes // 4), self.knobs["rows"]
        )

    def rows_of(self, block: Index) -> tuple[Index, Index]:
        """A block's first row, and their count."""
        if is_known(self.blocks) and self.blocks == 1:
            return 0, self.rows
        if not self.has_open_rows:
            first = block * self.block_rows
            return first, smaller(self.rows - first, self.block_rows)
        # The half keeps rounding from losing the last tile.
        tiles = cast("float64", self.tiles) + splat(0.5, 1, "float64")
        pace = tiles / cast("float64", self.blocks)

        def start(number: Index) -> Index:
            tile = cast("int64", cast("float64", as_index(number)) * pace)
            return smaller(tile * self.knobs["rows"], self.rows)

        return start(block), start(block + 1) - start(block)


class Tilings:
    """The knobs of a product, for a template's `Grid`. Its rows may follow from knobs `given`."""

    def __init__(
        self,
        rows: Dim | Callable[[Knobs], Dim],
        columns: Dim,
        microkernel: Microkernel,
        target: Target,
        given: Sequence[str] = (),
    ) -> None:
        self._rows = rows if callable(rows) else lambda _: rows
        self._columns, self._microkernel, self._target = columns, microkernel, target
        self._given = given

    def tile(self, most_rows: int = _MOST_ROWS) -> tuple[Knob, Knob]:
        def heights(knobs: Knobs) -> list[int]:
            return [height for height, _ in self._shapes(knobs) if height <= most_rows]

        def widths(knobs: Knobs) -> list[int]:
            return [vectors for height, vectors in self._shapes(knobs) if height == knobs["rows"]]

        return Knob("rows", heights, self._given), Knob("vectors", widths, [*self._given, "rows"])

    def block(self) -> Knob:
        def sizes(knobs: Knobs) -> list[int]:
            if not is_fixed(self._rows(knobs)):
                return list(_OPEN_BLOCKS)
            tiles = ceil_div(self._rows(knobs), knobs["rows"])
            counts = {ceil_div(tiles, size) for size in (1, 4, 16, tiles)}
            return sorted({ceil_div(tiles, n) for n in counts | {self._target.concurrency}})

        return Knob("block", sizes, [*self._given, "rows"])

    def _shapes(self, knobs: Knobs) -> list[tuple[int, int]]:
        """As (rows, vectors). All use a good share of the registers."""
        most_rows = rows if isinstance(rows := self._rows(knobs), int) else _MOST_ROWS
        most_vectors = ceil_div(typical(self._columns), self._microkernel.lanes_on(self._target))
        registers = self._target.registers - self._microkernel.spare_registers
        shapes = [
            (height, vectors)
            for height in range(1, min(most_rows, _MOST_ROWS) + 1)
            for vectors in range(1, min(most_vectors, _MOST_VECTORS) + 1)
            if height * vectors + vectors <= registers  # The sums, and one step of the panel.
        ]
        most_sums = max(map(math.prod, shapes))
        return [shape for shape in shapes if math.prod(shape) >= 0.55 * most_sums]
