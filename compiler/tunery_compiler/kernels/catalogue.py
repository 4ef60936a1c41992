"""The templates."""

import functools
from typing import Any

from tunery_common.records import PLAN
from tunery_compiler.kernels.candidates import Candidates
from tunery_compiler.kernels.cpu.attention import AttentionTemplate
from tunery_compiler.kernels.cpu.attention_steps import AttentionStepTemplate
from tunery_compiler.kernels.cpu.block_dense import BlockDenseTemplate
from tunery_compiler.kernels.cpu.chains.depth_first import DepthFirstTemplate
from tunery_compiler.kernels.cpu.chains.layer_by_layer import LayerByLayerTemplate
from tunery_compiler.kernels.cpu.concatenate import ConcatenateTemplate
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.cpu.depthwise_conv import DepthwiseConvTemplate
from tunery_compiler.kernels.cpu.direct_conv import DirectConvTemplate
from tunery_compiler.kernels.cpu.grouped_conv import GroupedConvTemplate
from tunery_compiler.kernels.cpu.integer_depthwise import IntegerDepthwiseTemplate
from tunery_compiler.kernels.cpu.matmul import MatMulTemplate
from tunery_compiler.kernels.cpu.pooling import (
    AveragePoolTemplate,
    ByteMaxPoolTemplate,
    MaxPoolTemplate,
)
from tunery_compiler.kernels.cpu.rotary import RotaryTemplate
from tunery_compiler.kernels.cpu.row_wise import NormaliseTemplate, SoftmaxTemplate
from tunery_compiler.kernels.cpu.signal_conv import SignalConvTemplate
from tunery_compiler.kernels.cpu.strassen.template import StrassenTemplate
from tunery_compiler.kernels.cpu.transpose import TransposeTemplate
from tunery_compiler.kernels.cpu.winograd.compact import CompactWinogradTemplate
from tunery_compiler.kernels.cpu.winograd.floats import WinogradConvTemplate
from tunery_compiler.kernels.cpu.winograd.integers import IntegerWinogradTemplate
from tunery_compiler.kernels.cpu.winograd.wide import WideWinogradTemplate
from tunery_compiler.kernels.plugins import plugin_templates
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.kernels.scheduled.dlight import DLightTemplate
from tunery_compiler.kernels.scheduled.gpu_tiles import GpuTilesTemplate
from tunery_compiler.kernels.template import Template
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload

TEMPLATES: list[type[Template[Any]]] = [
    DenseTemplate,
    StrassenTemplate,
    BlockDenseTemplate,
    MatMulTemplate,
    DirectConvTemplate,
    SignalConvTemplate,
    WinogradConvTemplate,
    WideWinogradTemplate,
    CompactWinogradTemplate,
    IntegerWinogradTemplate,
    DepthwiseConvTemplate,
    GroupedConvTemplate,
    IntegerDepthwiseTemplate,
    MaxPoolTemplate,
    ByteMaxPoolTemplate,
    AveragePoolTemplate,
    AttentionTemplate,
    AttentionStepTemplate,
    RotaryTemplate,
    SoftmaxTemplate,
    NormaliseTemplate,
    ConcatenateTemplate,
    TransposeTemplate,
    LayerByLayerTemplate,
    DepthFirstTemplate,
]


def templates_for(workload: Workload, target: Target) -> list[Template[Any]]:
    """Those that have a space, which leaves out the auto-scheduler's."""
    if GpuTilesTemplate.serves(workload, target):
        return [DLightTemplate(workload, target), GpuTilesTemplate(workload, target)]
    if target.is_gpu:
        return [DLightTemplate(workload, target)]
    ours = [
        template(workload, target)
        for template in TEMPLATES
        if template.accepts(workload) and template.takes_types(workload, target)
    ]
    others = AutoScheduleTemplate.name, DLightTemplate.name, GpuTilesTemplate.name
    taken = PLAN, *others, *(template.name for template in TEMPLATES)
    return ours + plugin_templates(workload, target, taken)


@functools.lru_cache(maxsize=4096)
def default_cycles(workload: Workload, target: Target) -> float:
    """The least estimate."""
    return Candidates(templates_for(workload, target)).default.cycles
