"""The templates, and a workload's candidates among them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.arrays import Array
from tunery.records import config_id
from tunery_compiler.kernels.attention import AttentionTemplate
from tunery_compiler.kernels.concatenate import ConcatenateTemplate
from tunery_compiler.kernels.dense import DenseTemplate
from tunery_compiler.kernels.depthwise_conv import DepthwiseConvTemplate
from tunery_compiler.kernels.direct_conv import DirectConvTemplate
from tunery_compiler.kernels.epilogue import Output
from tunery_compiler.kernels.grouped_conv import GroupedConvTemplate
from tunery_compiler.kernels.matmul import MatMulTemplate
from tunery_compiler.kernels.pooling import AveragePoolTemplate, MaxPoolTemplate
from tunery_compiler.kernels.program import Program
from tunery_compiler.kernels.row_wise import NormaliseTemplate, SoftmaxTemplate
from tunery_compiler.kernels.template import Arguments, Knobs, Template
from tunery_compiler.kernels.transpose import TransposeTemplate
from tunery_compiler.kernels.winograd_conv import WinogradConvTemplate
from tunery_compiler.kernels.workloads import Shape, Workload
from tunery_compiler.target import Target

TEMPLATES: list[type[Template[Any]]] = [
    DenseTemplate,
    MatMulTemplate,
    DirectConvTemplate,
    WinogradConvTemplate,
    DepthwiseConvTemplate,
    GroupedConvTemplate,
    MaxPoolTemplate,
    AveragePoolTemplate,
    AttentionTemplate,
    SoftmaxTemplate,
    NormaliseTemplate,
    ConcatenateTemplate,
    TransposeTemplate,
]


@dataclass(frozen=True)
class Candidate:
    """One way to compute one workload."""

    template: Template[Any]
    knobs: Knobs

    @functools.cached_property
    def id(self) -> str:
        return config_id(self.template.name, self.knobs)

    @functools.cached_property
    def cycles(self) -> float:
        return self.template.estimate(self.knobs)

    @property
    def algorithm(self) -> tuple[str, int | None]:
        """Winograd counts as another algorithm at each size."""
        return self.template.name, self.knobs.get("outputs")

    def pack(self, weights: Array) -> Array:
        return np.ravel(self.template.pack(weights, self.knobs))

    def function(self, name: str, shapes: Sequence[Shape]) -> Any:
        """The kernel, as a function of inputs, packed weights, epilogue operands and output.

        `shapes` are the caller's: kernels see flat memory, so any of the right size will do.
        """
        workload = self.template.workload
        program = Program(threaded=self.template.target.threads > 1)
        *memories, output = [program.parameter(f"tensor{n}", s) for n, s in enumerate(shapes)]
        count = len(memories) - len(workload.epilogue.operands)
        shape = workload.output_shape
        destination = Output(program, output, shape, workload.epilogue, memories[count:])
        self.template.emit(program, Arguments(memories[:count], destination), self.knobs)
        return program.finish(name)


def templates_for(workload: Workload, target: Target) -> list[Template[Any]]:
    return [template(workload, target) for template in TEMPLATES if template.accepts(workload)]


def candidates_for(workload: Workload, target: Target) -> list[Candidate]:
    """All of them, the best estimate first."""
    candidates = [
        Candidate(template, knobs)
        for template in templates_for(workload, target)
        for knobs in template.space()
    ]
    return sorted(candidates, key=lambda candidate: candidate.cycles)
