"""Writes a decoder's new keys or values behind those of its cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Index, Memory, Program, splat


@dataclass(frozen=True)
class Append(Routine):
    """It takes the cache and the new rows, both by batch, head, position and channel.

    A third input may say where each item's new rows start. Zeros then fill what is left.
    """

    name = "append"

    def ranges(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[int, Any, str]]:
        _, added, *starts, result = shapes
        return [(2, result[2] - added[2] + 1, "a sequence's length") for _ in starts]

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        cache, added, *starts, result = tensors
        batch, heads, length, depth = result.shape
        cached, count = cache.shape[2], added.shape[2]

        def write(at: Index, size: Index, source: Memory | None, first: Index = 0) -> None:
            at, first, lanes = program.let(at), program.let(first), target.lanes
            for place, n in program.pieces("vector", program.let(size), 4 * lanes, then=lanes):
                values = source.load(first + place, n) if source else splat(0, n, result.dtype)
                result.store(at + place, values)

        with program.loop("head", batch * heads, parallel=True) as head:
            start = program.let(starts[0].load(head // heads)) if starts else cached
            at = head * length + start
            write(head * length * depth, start * depth, cache, head * cached * depth)
            write(at * depth, count * depth, added, head * count * depth)
            if starts:
                write((at + count) * depth, (length - start - count) * depth, None)
