"""The templates, and a workload's candidates among them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.arrays import Array
from tunery_common.records import PLAN, config_id
from tunery_compiler.kernels.cpu.attention import AttentionTemplate
from tunery_compiler.kernels.cpu.concatenate import ConcatenateTemplate
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.cpu.depthwise_conv import DepthwiseConvTemplate
from tunery_compiler.kernels.cpu.direct_conv import DirectConvTemplate
from tunery_compiler.kernels.cpu.grouped_conv import GroupedConvTemplate
from tunery_compiler.kernels.cpu.matmul import MatMulTemplate
from tunery_compiler.kernels.cpu.pooling import AveragePoolTemplate, MaxPoolTemplate
from tunery_compiler.kernels.cpu.row_wise import NormaliseTemplate, SoftmaxTemplate
from tunery_compiler.kernels.cpu.transpose import TransposeTemplate
from tunery_compiler.kernels.cpu.winograd_conv import WinogradConvTemplate
from tunery_compiler.kernels.plugins import outside_templates
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.kernels.scheduled.dlight import DLightTemplate
from tunery_compiler.kernels.template import Knobs, Template
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import Signature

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


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to compute one workload."""

    template: Template[Any]
    knobs: Knobs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash((self.id, self.template.workload))

    @property
    def _identity(self) -> tuple[str, Workload, Target]:
        return self.id, self.template.workload, self.template.target

    @functools.cached_property
    def id(self) -> str:
        return config_id(self.template.id, self.knobs)

    @functools.cached_property
    def cycles(self) -> float:
        return self.template.estimate(self.knobs)

    @property
    def algorithm(self) -> tuple[str, int | None]:
        """Winograd counts as another algorithm at each size."""
        return self.template.name, self.knobs.get("outputs")

    def pack(self, weights: Array) -> Array:
        return np.ravel(self.template.pack(weights, self.knobs))

    def function(self, name: str, signature: Signature) -> Any:
        return self.template.function(name, signature, self.knobs)


def templates_for(workload: Workload, target: Target) -> list[Template[Any]]:
    """Those that list their settings, which leaves out the auto-scheduler's."""
    if target.is_gpu:
        return [DLightTemplate(workload, target)]
    ours = [template(workload, target) for template in TEMPLATES if template.accepts(workload)]
    taken = (
        PLAN,
        AutoScheduleTemplate.name,
        DLightTemplate.name,
        *(template.name for template in TEMPLATES),
    )
    return ours + outside_templates(workload, target, taken)


@functools.lru_cache(maxsize=4096)
def default_cycles(workload: Workload, target: Target) -> float:
    """The least estimate."""
    return min(t.estimate(knobs) for t in templates_for(workload, target) for knobs in t.settings)
