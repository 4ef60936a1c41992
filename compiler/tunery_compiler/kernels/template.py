"""What a kernel template provides."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from tvm import tirx

from tunery.arrays import Array
from tunery_common.records import template_id
from tunery_compiler.kernels.output import Output
from tunery_compiler.kernels.sizes import Sizes
from tunery_compiler.kernels.space import Knobs, ListedSpace, Space
from tunery_compiler.target import Target
from tunery_compiler.tir.functions import FEATURES
from tunery_compiler.tir.program import Index, Memory, Program
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.dims import Dim, Open, typical
from tunery_compiler.workloads.signature import Signature

Work = TypeVar("Work", bound=Workload)


class Tile(NamedTuple):
    """What a kernel holds in registers, and how many of those it does in a run."""

    rows: int = 1
    vectors: int = 1
    block: int = 1


class Template(ABC, Generic[Work]):
    """One algorithm, for one workload on one target."""

    name: str
    # Records hold for one version. Raise it when the same knobs come to mean other code.
    version: int
    input_types: tuple[str, ...] = ("float32",)
    needs_trial = False  # Whether it is never a default, whatever its estimate.
    fuses_layers = False  # Whether its kernel runs in place of those of a chain's layers.

    def __init__(self, workload: Work, target: Target) -> None:
        self.workload = workload
        self.target = target

    def __reduce__(self) -> tuple[Any, ...]:
        """Candidates travel to the process that measures them, without their template's caches."""
        return type(self), (self.workload, self.target)

    @property
    def id(self) -> str:
        return template_id(self.name, self.version)

    @staticmethod
    @abstractmethod
    def accepts(workload: Workload) -> bool: ...

    @classmethod
    def takes_types(cls, workload: Workload, target: Target) -> bool:
        """Whether it can compute the workload's number types there."""
        return workload.dtypes.inputs in cls.input_types and not workload.has_narrow_weights

    @property
    def cpu_features(self) -> tuple[str, ...]:
        """Those that its kernels' own instructions need."""
        return ()

    @abstractmethod
    def space(self) -> Iterable[Knobs]:
        """Every setting worth measuring, as a `Grid` or a list. All must be correct."""

    @functools.cached_property
    def settings(self) -> Space:
        given = self.space()
        return given if isinstance(given, Space) else ListedSpace(given)

    @functools.cached_property
    def favourite(self) -> Knobs:
        """The setting with the least estimate."""
        return self.settings.default(self.estimate)

    def estimate(self, knobs: Knobs) -> float:
        """Rough cycles. The least is the default, and the cost model learns the error.

        Without an estimate, a kernel is used only once it has won a trial.
        """
        return math.inf

    def algorithm_of(self, knobs: Knobs) -> str:
        """Estimates err most between algorithms, so each gets a trial and a place in a plan."""
        return self.name

    def works_in_place(self, knobs: Knobs) -> bool:
        """Whether its output may be its residual: it stores each element once, and nothing else."""
        return False

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile()

    def features_of(self, knobs: Knobs) -> dict[str, float]:
        """What the cost model learns from. A name means the same in every template."""
        work, tile = self.workload, self.tile_of(knobs)
        *pixels, channels = map(typical, work.output_shape)
        weights = math.prod(map(typical, work.weight_shape or ()))
        return {f"knob {name}": value for name, value in knobs.items()} | {
            f"template {self.name}": 1,
            "pixels": math.prod(pixels),
            "channels": channels,
            "inputs": math.prod(map(typical, work.input_shapes[0])),
            "weights": weights,
            "depth": weights / channels,
            "steps": len(work.epilogue.steps),
            "sums": tile.rows * tile.vectors,
            "block rows": tile.rows * tile.block,
            "blocks": math.prod(pixels) / (tile.rows * tile.block),
            "panels": channels / (tile.vectors * self.target.lanes),
        }

    def pack(self, weights: Array, knobs: Knobs) -> Array:
        """The weights as the kernel reads them."""
        return weights

    def pack_at(self, position: int, weights: Array, knobs: Knobs) -> Array:
        """For a workload that has several."""
        return self.pack(weights, knobs)

    @abstractmethod
    def function(self, name: str, signature: Signature, knobs: Knobs) -> Any:
        """The kernel, in TIR. `signature` has the caller's shapes, and the weights as packed.

        Kernels see flat memory, so any shapes of the right sizes will do. After its tensors, a
        kernel takes an int64 for each of the workload's symbols.
        """


@dataclass
class Buffers:
    inputs: tuple[Memory, ...]
    constants: tuple[Memory, ...]  # Packed.
    output: Output
    sizes: Sizes
    # Where a line of the input lies, for the templates that work line by line.
    input_line: Callable[[Index], Index] = lambda line: line


class ProgramTemplate(Template[Work]):
    """A template that writes its loops as they shall run."""

    def on_threads(self, cycles: float, jobs: Dim) -> float:
        """The time of work that is cut into equal jobs."""
        count = typical(jobs)
        return cycles * math.ceil(count / self.target.concurrency) / count

    def function(self, name: str, signature: Signature, knobs: Knobs) -> Any:
        def unchecked(size: Dim) -> Index:
            return tirx.Var("size", "int64") if isinstance(size, Open) else size

        program = Program(threaded=self.target.threads > 1)
        memories = signature.filled(
            program.parameter(f"tensor{n}", list(map(unchecked, tensor.shape)), tensor.dtype)
            for n, tensor in enumerate(signature)
        )
        sizes = Sizes(program, self.workload)
        (result,), shape = memories.outputs, sizes.workload.output_shape
        output = Output(program, result, shape, self.workload.epilogue, memories.operands)
        for _ in program.only_if(*(size > 0 for size in shape)):
            self.emit(program, Buffers(memories.inputs, memories.constants, output, sizes), knobs)
        return program.finish(name).with_attr(FEATURES, " ".join(self.cpu_features))

    @abstractmethod
    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None: ...
