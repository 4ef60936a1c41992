"""How a line of outputs is cut into tiles, so that few of them must mind the image's border."""

import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from tvm import tirx

from tunery_compiler.kernels.sizes import Sizes
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Program,
    as_index,
    ceil_div,
    is_known,
    smaller,
    spans,
)
from tunery_compiler.workloads import Axis, dims

_WIDEST_UNROLLED = 32  # A window that spans more gets a loop across too.
_PIXELS_PER_SINGLE = 3  # A pixel on its own takes as long as so many of a tile.


class Pixels(NamedTuple):
    """The outputs of one tile."""

    first: Index
    size: int
    # The columns that only a run shows to be in the image, counted from the first that it reads.
    checked: Container[int] = ()

    @property
    def places(self) -> list[Index]:
        return [self.first + n for n in range(self.size)]

    def reads(self, offset: int, column: Index, width: Index) -> Expr | bool:
        """Whether its column at `offset`, which is the image's `column`, lies in the image."""
        if is_known(column, width):
            return 0 <= column < width
        if offset in self.checked:
            return tirx.all(as_index(column) >= 0, as_index(column) < width)
        return True


def unrolls(x: Axis) -> bool:
    paddings = map(dims.typical, (x.before, x.after))
    return max(dims.greatest(x.kernel * x.dilation), *paddings) <= _WIDEST_UNROLLED


def tiles_across(program: Program, sizes: Sizes, x: Axis, pixels: int) -> Iterator[Pixels]:
    if not unrolls(x):
        return _under_wide_window(program, sizes, x, pixels)
    if dims.is_fixed(*dict(x).values()):
        return _of_fixed_width(program, sizes.workload.x, pixels)
    return _of_open_width(program, sizes, x, pixels)


def _under_wide_window(program: Program, sizes: Sizes, x: Axis, pixels: int) -> Iterator[Pixels]:
    """A tile that touches the border is one pixel."""
    first = dims.minimum(ceil_div(x.before, x.stride), x.outputs)
    inside = (x.size + x.before - x.span) // x.stride + 1
    end = first + dims.maximum(dims.minimum(inside, x.outputs) - first, 0) // pixels * pixels
    for start, stop, size in ((0, first, 1), (first, end, pixels), (end, x.outputs, 1)):
        if (count := (stop - start) // size) != 0:
            with program.loop("across", sizes.of(count)) as tile:
                yield Pixels(sizes.of(start) + tile * size, size)


def _of_fixed_width(program: Program, x: Any, pixels: int) -> Iterator[Pixels]:
    """A tile that touches the border is written out, with an int start."""

    def is_plain(tile: tuple[int, int]) -> bool:
        return tile[1] == pixels and all(_stays_inside(x, *tile))

    for plain, run in itertools.groupby(spans(x.outputs, pixels), is_plain):
        tiles = list(run)
        if plain:
            with program.loop("across", len(tiles)) as tile:
                yield Pixels(tiles[0][0] + tile * pixels, pixels)
        else:
            yield from itertools.starmap(Pixels, tiles)


def _of_open_width(program: Program, sizes: Sizes, axis: Axis, pixels: int) -> Iterator[Pixels]:
    """A tile that touches the border checks its outer columns. The last overlaps the one before.

    Single pixels check all their columns. They do what is too little for a tile.
    """
    x, span = sizes.workload.x, dims.typical(axis.span)
    overhang = axis.reach - axis.before - axis.size
    before, after = (n if isinstance(n, int) else span // 2 for n in (axis.before, axis.after))
    after = overhang if isinstance(overhang, int) else after + x.stride - 1
    columns = range((pixels - 1) * x.stride + span)
    outer = [n for n in columns if n < before or n >= len(columns) - after]
    fits = tirx.all(
        as_index(x.outputs) >= pixels,
        as_index(x.before) <= before,
        as_index(sizes.of(overhang)) <= after,
    )
    count = as_index(ceil_div(x.outputs - pixels // _PIXELS_PER_SINGLE, pixels))
    count = program.let(tirx.Select(fits, count, as_index(0)))
    with program.loop("across", count) as tile:
        first = program.let(smaller(tile * pixels, x.outputs - pixels))
        is_plain = tirx.all(*_stays_inside(x, first, pixels))
        for _ in program.only_if(is_plain if outer else True):
            yield Pixels(first, pixels)
        for _ in program.only_if(bool(outer), tirx.Not(is_plain)):
            yield Pixels(first, pixels, outer)
    with program.loop("across", x.outputs - count * pixels) as place:
        yield Pixels(count * pixels + place, 1, range(span))


def _stays_inside(x: Any, first: Index, count: int) -> tuple[Any, Any]:
    """On the left, and on the right."""
    return first * x.stride >= x.before, (
        first + count - 1
    ) * x.stride + x.span - x.before <= x.size
