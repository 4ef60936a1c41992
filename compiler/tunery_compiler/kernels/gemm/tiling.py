"""How a product is cut into tiles, blocks and panels, and the knobs that choose that."""

import math
from collections.abc import Callable, Sequence

from tunery_compiler.kernels.gemm.packing import PackedLayout
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knob, Knobs
from tunery_compiler.target import Target
from tunery_compiler.tir.program import ceil_div
from tunery_compiler.workloads.dims import Dim

_MOST_ROWS, _MOST_VECTORS = 14, 8

PREFETCH, UNROLL = Knob("prefetch", (0, 1)), Knob("unroll", (1, 4))


class Gemm:
    """A product's sizes, with its knobs and its microkernel."""

    def __init__(
        self,
        rows: Dim,
        depth: int,
        columns: int,
        knobs: Knobs,
        microkernel: Microkernel,
        target: Target,
        runs: int = 1,
    ) -> None:
        self.rows, self.depth, self.columns = rows, depth, columns
        self.knobs, self.microkernel, self.target = knobs, microkernel, target
        self.lanes = lanes = microkernel.lanes_on(target)
        self.layout = PackedLayout(
            depth, columns, knobs["vectors"], lanes, microkernel.depth_step, runs
        )
        self.panel_columns, self.panels = self.layout.panel_columns, self.layout.panels
        self.block_rows = min(rows, knobs["rows"] * knobs["block"])
        self.blocks = ceil_div(rows, self.block_rows)


class Tilings:
    """The knobs of a product, for a template's `Grid`. Its rows may follow from knobs `given`."""

    def __init__(
        self,
        rows: Dim | Callable[[Knobs], Dim],
        columns: int,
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
            tiles = ceil_div(self._rows(knobs), knobs["rows"])
            counts = {ceil_div(tiles, size) for size in (1, 4, 16, tiles)}
            return sorted({ceil_div(tiles, n) for n in counts | {self._target.concurrency}})

        return Knob("block", sizes, [*self._given, "rows"])

    def _shapes(self, knobs: Knobs) -> list[tuple[int, int]]:
        """As (rows, vectors). All use a good share of the registers."""
        most_vectors = ceil_div(self._columns, self._microkernel.lanes_on(self._target))
        registers = self._target.registers - self._microkernel.spare_registers
        shapes = [
            (height, vectors)
            for height in range(1, min(self._rows(knobs), _MOST_ROWS) + 1)
            for vectors in range(1, min(most_vectors, _MOST_VECTORS) + 1)
            if height * vectors + vectors <= registers  # The sums, and one step of the panel.
        ]
        most_sums = max(map(math.prod, shapes))
        return [shape for shape in shapes if math.prod(shape) >= 0.55 * most_sums]
