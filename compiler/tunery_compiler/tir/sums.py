"""How long sums are kept from drifting.

Equal terms all round the same way, so the error of a float32 sum grows in proportion to
its length, and not to the root of that.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm import te, tirx

from tunery_compiler.tir.program import Expr, cast, ceil_div, splat

LONGEST_CHAIN = 256  # The most terms that a template adds one after another in float32.


@dataclass(frozen=True)
class Sums:
    """How a workload's definition adds up more than the `longest` that float32 is trusted with."""

    float64: Literal["fast", "slow", "absent"]
    longest: int = LONGEST_CHAIN

    def of(
        self, term: Callable[..., Expr], shape: Sequence[Any], extents: Mapping[str, int], name: str
    ) -> Any:
        """`term` takes an index in `shape`, and then one in `extents`."""
        is_long = math.prod(extents.values()) > self.longest
        if is_long and self.float64 == "absent":
            return self._in_parts(term, shape, list(extents.values()), name)
        axes = [te.reduce_axis((0, extent), label) for label, extent in extents.items()]

        def total(*at: Expr) -> Expr:
            return te.sum(widened(term(*at, *axes)) if is_long else term(*at, *axes), axes)

        return te.compute(shape, total, name)

    def _in_parts(
        self, term: Callable[..., Expr], shape: Sequence[Any], extents: list[int], name: str
    ) -> Any:
        count, k = math.prod(extents), te.reduce_axis((0, LONGEST_CHAIN), "within")

        def part(*at: Expr) -> Expr:
            place = at[-1] * LONGEST_CHAIN + k
            inner = [place // math.prod(extents[n + 1 :]) % size for n, size in enumerate(extents)]
            return te.sum(tirx.if_then_else(place < count, term(*at[:-1], *inner), splat(0, 1)), k)

        length = ceil_div(count, LONGEST_CHAIN)
        parts = te.compute((*shape, length), part, f"parts_of_{name}")
        return self.of(parts, shape, {"part": length}, f"{name}_of_parts")


def widened(value: Expr) -> Expr:
    return cast("float64", value)


def narrowed(value: Expr) -> Expr:
    return cast("float32", value)
