"""A chain in one kernel, which takes each line through all the layers while it is in the cache.

Between two layers lies a ring of the few lines that the next window reads. Threads take strips of
the image, and each computes for itself the lines at the edge that it shares with another.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from tvm import tirx

from tunery_compiler.kernels.bandwidth import L3_BYTES_PER_CYCLE
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.chains.layers import ChainTemplate
from tunery_compiler.kernels.cpu.chains.stages import Lines, Stage, stage_of
from tunery_compiler.kernels.space import Grid, Knob, Knobs, Space
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.program import Index, Program, ceil_div, equal, larger, smaller
from tunery_compiler.workloads.dims import typical

_MARGIN = 1.03  # Of equal estimates, the layers' own kernels are the better known.


def _named(number: int, name: str) -> str:
    return f"{name} {number + 1}"


def _renamed(number: int, knob: Knob) -> Knob:
    def values(knobs: Knobs) -> list[int]:
        given = {name: knobs[_named(number, name)] for name in knob.given}
        return list(knob.values(given) if callable(knob.values) else knob.values)

    return Knob(_named(number, knob.name), values, [_named(number, name) for name in knob.given])


def _lines(
    program: Program, stage: Stage, lowest: Index, done: Index, end: Index
) -> Iterator[Index]:
    """Loop over the first lines of the bands that a step adds to a strip."""
    first = program.let(larger(done, lowest))
    with program.loop("line", larger(smaller(end, stage.image.height) - first, 0)) as place:
        line = program.let(first + place)
        is_new = stage.band == 1 or tirx.any(equal(line % stage.band, 0), equal(line, lowest))
        for _ in program.only_if(is_new):
            yield line // stage.band * stage.band


class _Space(Grid):
    """The layers' tiles do not depend on each other, so each is chosen alone."""

    def __init__(self, stages: list[Stage], strips: Knob) -> None:
        tiles = (_renamed(n, knob) for n, stage in enumerate(stages) for knob in stage.tile)
        super().__init__(*tiles, strips)
        self._stages = stages

    def default(self, estimate: Callable[[Knobs], float]) -> Knobs:
        tiles = (Grid(*stage.tile).default(stage.cycles) for stage in self._stages)
        chosen = {
            _named(n, name): value for n, own in enumerate(tiles) for name, value in own.items()
        }
        return min((chosen | strips for strips in Grid(self.knobs[-1])), key=estimate)


class DepthFirstTemplate(ChainTemplate):
    name = "depth_first"
    version = 1
    fuses_layers = True

    def space(self) -> Space:
        """`strips` are those of one image."""
        (batch, height, _), threads = self.workload.images[-1], self.target.concurrency
        fewest = threads // math.gcd(threads, batch)
        counts = {min(fewest * n, height) for n in ((1, 2, 4) if threads > 1 else (1,))}
        return _Space(self._stages, Knob("strips", sorted(counts)))

    def kernels(self, knobs: Knobs) -> list[Candidate]:
        return [stage.kernel(own) for stage, own in self._with_knobs(knobs)]

    def estimate(self, knobs: Knobs) -> float:
        (batch, height, _), strips = self.workload.images[-1], knobs["strips"]
        lines = ceil_div(height, strips)
        cycles = sum(
            min(end - first, stage.image.height) * stage.cycles(own)
            for (stage, own), (first, end) in zip(
                self._with_knobs(knobs), self._needed(0, lines), strict=True
            )
        )
        weights = sum(typical(tensor.size) for tensor in self.workload.signature.constants)
        rings = sum(
            n * stage.line_size for n, stage in zip(self._rings, self._stages, strict=False)
        )
        passes = lines if self.target.outgrows_cache(2 * (weights + rings)) else 1
        cycles += passes * 4 * weights / L3_BYTES_PER_CYCLE
        return _MARGIN * self.on_threads(batch * strips * cycles, batch * strips)

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        (batch, height, _), strips = self.workload.images[-1], knobs["strips"]
        (first_stage, first_knobs), *others = self._with_knobs(knobs)
        own, *others_own = self.arguments(buffers)
        writers = [first_stage.prepare(program, Lines(buffers.inputs[0]), own, first_knobs)]
        with program.loop("strip", batch * strips, parallel=True) as job, program.on_one_thread():
            rings = [
                Lines(
                    program.scratch("ring", count * stage.line_size),
                    count,
                    stage.image.height if stage.band > 1 else None,
                )
                for count, stage in zip(self._rings, self._stages, strict=False)
            ]
            for (stage, stage_knobs), ring, own in zip(others, rings, others_own, strict=True):
                writers.append(stage.prepare(program, ring, own, stage_knobs))
            top, bottom = (program.let((job % strips + n) * height // strips) for n in range(2))
            # The steps before the strip's first line only fill the rings.
            with program.loop("step", bottom - top + self._lead) as step:
                last = program.let(top + step - self._lead)
                for stage, write, result, (lowest, _), (_, done), (_, end) in zip(
                    self._stages,
                    writers,
                    [*rings, Lines(buffers.output.memory)],
                    self._needed(top, bottom),
                    self._needed(top, last),
                    self._needed(top, last + 1),
                    strict=True,
                ):
                    for line in _lines(program, stage, larger(lowest, 0), done, end):
                        write(program.let(job // strips * stage.image.height + line), result)

    @functools.cached_property
    def _stages(self) -> list[Stage]:
        pairs = zip(self.workload.layers, self.workload.images, strict=True)
        return [stage_of(layer, image, self.target) for layer, image in pairs]

    def _with_knobs(self, knobs: Knobs) -> list[tuple[Stage, Knobs]]:
        return [
            (stage, {knob.name: knobs[_named(n, knob.name)] for knob in stage.tile})
            for n, stage in enumerate(self._stages)
        ]

    def _needed(self, first: Index, end: Index) -> list[tuple[Index, Index]]:
        """For these lines of the last layer, those of each. Padding counts as lines too."""
        found = [(first, end)]
        for down in (stage.down for stage in self._stages[:0:-1]):
            first, end = (
                first * down.stride - down.before,
                (end - 1) * down.stride - down.before + down.span,
            )
            found.insert(0, (first, end))
        return found

    @functools.cached_property
    def _paces(self) -> list[int]:
        """The lines that each layer computes in one step."""
        pairs = zip(self._needed(0, 1), self._needed(0, 2), strict=True)
        return [later - earlier for (_, earlier), (_, later) in pairs]

    @functools.cached_property
    def _rings(self) -> list[int]:
        """The lines that the next layer reads in one step, and room for the rest of a band."""
        rings = []
        for (writer, reader), pace in zip(
            itertools.pairwise(self._stages), self._paces[1:], strict=True
        ):
            read = (pace - 1) * reader.down.stride + reader.down.span
            rings.append(ceil_div(read + writer.band - 1, writer.band) * writer.band)
        return rings

    @property
    def _lead(self) -> int:
        pairs = zip(self._needed(0, 1), self._paces, strict=True)
        return int(max(ceil_div(end - first, pace) - 1 for (first, end), pace in pairs))
