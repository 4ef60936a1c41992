"""A rule that schedules matrix products for CUDA, in tiles that pass through shared memory.

DLight's has one size of tile, which leaves most of a large GPU idle on a small batch. It also
reads the weights across their rows, and takes only one product in a function.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

SIDE = 16  # A block has this many threads along the rows, and along the columns.

_WARP, _ROWS_PER_BLOCK = 32, 4
_REDUCED = tirx.IterVar.CommReduce


@dataclass(frozen=True)
class TiledProducts:
    """A thread sums `rows` by `columns` results. A block loads `depth` steps at a time."""

    products: tuple[str, ...]  # The names of their blocks.
    rows: int
    columns: int
    depth: int

    def apply(self, function: Any, *_: object) -> Any:
        schedule = s_tir.Schedule(function)
        for name in self.products:
            self._tile(schedule, schedule.get_sblock(name))
        while any(_inline(schedule, block) for block in _unscheduled(schedule)):
            pass
        for block in _unscheduled(schedule):
            _reduce_in_warps(schedule, block)
        return schedule

    def _tile(self, schedule: Any, product: Any) -> None:
        row, column = _row_and_column(schedule.get(product))
        multiples = {row: SIDE * self.rows, column: SIDE * self.columns}
        spatial = range(len(schedule.get_loops(product)) - 1)
        schedule.pad_einsum(product, [*(multiples.get(axis, 1) for axis in spatial), self.depth])
        *loops, depth = schedule.get_loops(product)
        batch = [loops[axis] for axis in spatial if axis not in multiples]
        tile_row, down, rows = schedule.split(loops[row], [None, SIDE, self.rows])
        tile_column, across, columns = schedule.split(loops[column], [None, SIDE, self.columns])
        piece, step = schedule.split(depth, [None, self.depth])
        schedule.reorder(*batch, tile_row, tile_column, down, across, piece, step, rows, columns)
        schedule.bind(schedule.fuse(*batch, tile_row, tile_column), "blockIdx.x")
        schedule.bind(down, "threadIdx.y")
        schedule.bind(across, "threadIdx.x")

        sums = schedule.cache_write(product, 0, "local")
        schedule.reverse_compute_at(sums, across, preserve_unit_loops=True)
        for operand in range(2):
            _share(schedule, schedule.cache_read(product, operand, "shared"), piece)
        schedule.decompose_reduction(product, piece)


def _row_and_column(product: Any) -> tuple[int, int]:
    """The positions of the axis that only the left operand has, and of the right one's."""
    axes = [axis.var for axis in product.iter_vars]
    left, right = (
        {n for n, axis in enumerate(axes) if any(axis.same_as(at.min) for at in read.region)}
        for read in product.reads
    )
    (row,), (column,) = left - right, right - left
    return row, column


def _share(schedule: Any, copy: Any, loop: Any) -> None:
    """Neighbouring threads load neighbouring elements."""
    rank = len(schedule.get_loops(copy))
    schedule.compute_at(copy, loop, preserve_unit_loops=True)
    elements = schedule.fuse(*schedule.get_loops(copy)[-rank:])
    turns, down, across = schedule.split(elements, [None, SIDE, SIDE])
    schedule.unroll(turns)
    schedule.bind(down, "threadIdx.y")
    schedule.bind(across, "threadIdx.x")
    schedule.storage_align(copy, 0, axis=-2, factor=8, offset=4)  # Rows start in different banks.


def _unscheduled(schedule: Any) -> list[Any]:
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    return [b for b in blocks if schedule.get(schedule.get_loops(b)[0]).thread_binding is None]


def _inline(schedule: Any, block: Any) -> bool:
    if schedule.get(block).init is None:
        for inline in (schedule.compute_inline, schedule.reverse_compute_inline):
            with contextlib.suppress(s_tir.ScheduleError):
                inline(block)
                return True
    return False


def _reduce_in_warps(schedule: Any, block: Any) -> None:
    """Such as a softmax's sums, between two products."""
    axes = list(zip(schedule.get(block).iter_vars, schedule.get_loops(block), strict=True))
    results = schedule.fuse(*(loop for axis, loop in axes if axis.iter_type != _REDUCED))
    terms = schedule.fuse(*(loop for axis, loop in axes if axis.iter_type == _REDUCED))
    group, result = schedule.split(results, [None, _ROWS_PER_BLOCK])
    schedule.bind(group, "blockIdx.x")
    schedule.bind(result, "threadIdx.y")
    schedule.bind(schedule.split(terms, [None, _WARP])[1], "threadIdx.x")
