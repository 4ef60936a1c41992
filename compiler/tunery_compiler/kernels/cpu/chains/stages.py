"""The layers of a fused chain, each of which computes one line of its result at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tunery_compiler.kernels.bandwidth import L2_BYTES_PER_CYCLE
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.chains.layers import buffers_of, is_wide, template_of
from tunery_compiler.kernels.cpu.direct_conv import DirectConvTemplate
from tunery_compiler.kernels.cpu.lines import Line, LineTemplate
from tunery_compiler.kernels.cpu.winograd.loops import taps_of
from tunery_compiler.kernels.cpu.winograd.wide import WideWinogradTemplate
from tunery_compiler.kernels.gemm import costs
from tunery_compiler.kernels.gemm.loops import GemmLoops, Left
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.kernels.gemm.tiling import Gemm, Tilings
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.space import Grid, Knob, Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.target import Target
from tunery_compiler.tir.program import CACHE_LINE, Index, Memory, Program, ceil_div, divided
from tunery_compiler.workloads import Axis, Conv, Dense, Windowed, Workload
from tunery_compiler.workloads.chain import Image
from tunery_compiler.workloads.signature import Arguments

_NO_PREFETCH = {"prefetch": 0, "unroll": 4, "slices": 1}  # The weights stay in the cache.
_ENDLESS_CACHE = 2**40
_LARGEST_PATCH = 4


@dataclass(frozen=True)
class Lines:
    """An image, whose lines are numbered through its batch. A `ring` holds only the last few."""

    memory: Memory
    ring: int | None = None
    height: int | None = None  # If it is given, each of the batch starts at the ring's start.

    def place_of(self, line: Index) -> Index:
        line = line if self.height is None else line % self.height
        return line if self.ring is None else 0 if self.ring == 1 else line % self.ring


LineWriter = Callable[[Index, Lines], None]  # Takes a line's number, and where it goes.


class Stage(ABC):
    template: ProgramTemplate[Any]
    band = 1  # The lines that it writes at once.

    def __init__(self, layer: Workload, image: Image, target: Target) -> None:
        """`image` is that of its result."""
        self.layer, self.image = layer, image
        # Templates prefetch what outgrows the cache, and a line does not.
        hardware = target.hardware.model_copy(update={"l2_bytes": _ENDLESS_CACHE})
        self._target = replace(target, hardware=hardware, threads=1)

    @property
    def down(self) -> Any:
        """How its lines read those of its input."""
        if isinstance(self.layer, Windowed):
            return self.layer.y
        return Axis(size=self.image.height, outputs=self.image.height)

    @property
    def line_size(self) -> int:
        return self.image.width * int(self.layer.output_shape[-1])  # type: ignore[arg-type]

    @functools.cached_property
    def tile(self) -> tuple[Knob, ...]:
        """Its knobs, which are the first two of its template's."""
        space = self.template.settings
        assert isinstance(space, Grid)
        return space.knobs[:2]

    def kernel(self, knobs: Knobs) -> Candidate:
        return Candidate(self.template, knobs)

    @abstractmethod
    def cycles(self, knobs: Knobs) -> float:
        """Of one line."""

    @abstractmethod
    def prepare(
        self, program: Program, source: Lines, own: Arguments[Memory], knobs: Knobs
    ) -> LineWriter:
        """Writes what comes before any line."""

    def _buffers(
        self, program: Program, source: Lines, own: Arguments[Memory], line: Index, result: Lines
    ) -> Buffers:
        """The whole layer's, moved so that what it stores at this line lands in the `result`."""
        moved = result.memory.after(program.let((result.place_of(line) - line) * self.line_size))
        buffers = buffers_of(program, self.layer, source.memory, own, moved)
        return replace(buffers, input_line=source.place_of)


class _Sliding(Stage):
    @functools.cached_property
    def template(self) -> LineTemplate[Any]:  # type: ignore[override]
        found = template_of(self.layer, self._target)
        assert isinstance(found, LineTemplate)
        return found

    def cycles(self, knobs: Knobs) -> float:
        return self.template.estimate(knobs) / (self.image.batch * self.image.height)

    def prepare(
        self, program: Program, source: Lines, own: Arguments[Memory], knobs: Knobs
    ) -> LineWriter:
        def write(line: Index, result: Lines) -> None:
            buffers = self._buffers(program, source, own, line, result)
            channels = self.template.workload.channels
            self.template.emit_line(program, buffers, knobs, Line(line, 0, channels))

        return write


class _Product(Stage):
    """Its rows are the pixels of one line."""

    @functools.cached_property
    def template(self) -> GemmTemplate[Any]:  # type: ignore[override]
        one_line: dict[str, Any] = {"rows": self.image.width}
        if isinstance(self.layer, Conv):
            one_line = {"batch": 1, "y": self.layer.y.model_copy(update={"outputs": 1})}
        found = template_of(self.layer.model_copy(update=one_line), self._target)
        assert isinstance(found, GemmTemplate)
        return found

    def kernel(self, knobs: Knobs) -> Candidate:
        block = ceil_div(self.image.width, knobs["rows"])
        return Candidate(self.template, knobs | _NO_PREFETCH | {"block": block})

    def cycles(self, knobs: Knobs) -> float:
        return costs.arithmetic_cycles(self._product(knobs))

    def prepare(
        self, program: Program, source: Lines, own: Arguments[Memory], knobs: Knobs
    ) -> LineWriter:
        layer, width, product = self.layer, self.image.width, self._product(knobs)
        if isinstance(layer, Dense):
            rows = Left(
                source.memory,
                lambda row: row * layer.depth,
                [(layer.depth, 1)],
                (width, layer.depth),
            )
        else:  # It is the first, and so has its whole input.
            assert isinstance(layer, Conv)
            whole = buffers_of(program, layer, source.memory, own, source.memory)
            rows = DirectConvTemplate(layer, self._target).windows(program, whole)(0)

        def write(line: Index, result: Lines) -> None:
            start, pitch = program.let(rows.row_start(source.place_of(line) * width)), rows.run[1]
            left = Left(rows.memory, lambda pixel: start + pixel * pitch, rows.walk, (width, pitch))
            kinds = zip(layer.epilogue.operands, own.operands, strict=True)
            operands = [m.after(line * self.line_size * (kind == "element")) for kind, m in kinds]
            moved = result.memory.after(program.let(result.place_of(line) * self.line_size))
            here = replace(own, operands=tuple(operands))
            output = buffers_of(program, self.template.workload, source.memory, here, moved).output
            GemmLoops(program, product).multiply(own.constants[0], lambda _: left, output)

        return write

    def _product(self, knobs: Knobs) -> Gemm:
        *depth, columns = self.template.workload.weight_shape
        sizes = self.image.width, math.prod(depth), columns
        return Gemm(*sizes, self.kernel(knobs).knobs, self.template.microkernel, self._target)


class _Patches(Stage):
    """A model's first layer, by Winograd's algorithm. Its product's rows are a line of patches."""

    layer: Conv

    @functools.cached_property
    def band(self) -> int:  # type: ignore[override]
        return min(WideWinogradTemplate(self.layer, self._target).output_sizes[-1], _LARGEST_PATCH)

    @functools.cached_property
    def template(self) -> WideWinogradTemplate:  # type: ignore[override]
        one_band = {"batch": 1, "y": self.layer.y.model_copy(update={"outputs": self.band})}
        return WideWinogradTemplate(self.layer.model_copy(update=one_band), self._target)

    @functools.cached_property
    def tile(self) -> tuple[Knob, ...]:
        return Tilings(self._across, self.layer.filters, FLOAT32, self._target).tile()

    def kernel(self, knobs: Knobs) -> Candidate:
        whole = {"outputs": self.band, "block": ceil_div(self._across, knobs["rows"])}
        return Candidate(self.template, knobs | _NO_PREFETCH | whole)

    def cycles(self, knobs: Knobs) -> float:
        product = self.template.product(self.kernel(knobs).knobs)
        side = self.band + taps_of(self.layer) - 1
        # Each panel reads the patches again. With so little depth, that shows.
        reading = product.panels * product.rows * 4 * CACHE_LINE / L2_BYTES_PER_CYCLE
        products = self.template.products(side) * (costs.arithmetic_cycles(product) + reading)
        return (products + self.template.transform_cycles(product, side)) / self.band

    def prepare(
        self, program: Program, source: Lines, own: Arguments[Memory], knobs: Knobs
    ) -> LineWriter:
        whole = buffers_of(program, self.layer, source.memory, own, source.memory)
        product = self.template.product(self.kernel(knobs).knobs)
        loops = self.template.loops(program, whole, product, shares_blocks=True)
        loops.prepare()

        def write(line: Index, result: Lines) -> None:
            item, down = divided(line, self.image.height)
            band = program.let(item * ceil_div(self.image.height, self.band) + down // self.band)
            output = self._buffers(program, source, own, line, result).output
            loops.emit_block(0, output, skipped=band * self._across)

        return write

    @property
    def _across(self) -> int:
        return int(ceil_div(self.image.width, self.band))


def stage_of(layer: Workload, image: Image, target: Target) -> Stage:
    if is_wide(layer):
        return _Patches(layer, image, target)
    is_product = isinstance(layer, Dense) or DirectConvTemplate.accepts(layer)
    return (_Product if is_product else _Sliding)(layer, image, target)
