"""What both kinds of chain share: a template for each layer, and the layers' buffers."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeGuard

from tunery.arrays import Array
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.cpu.depthwise_conv import DepthwiseConvTemplate
from tunery_compiler.kernels.cpu.direct_conv import DirectConvTemplate
from tunery_compiler.kernels.cpu.pooling import AveragePoolTemplate, MaxPoolTemplate
from tunery_compiler.kernels.cpu.winograd.loops import taps_of
from tunery_compiler.kernels.cpu.winograd.wide import WideWinogradTemplate
from tunery_compiler.kernels.output import Output
from tunery_compiler.kernels.sizes import Sizes
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Memory, Program
from tunery_compiler.workloads import Chain, Conv, Workload
from tunery_compiler.workloads.signature import Arguments

_TEMPLATES: list[type[ProgramTemplate[Any]]] = [
    DenseTemplate,
    DirectConvTemplate,
    DepthwiseConvTemplate,
    MaxPoolTemplate,
    AveragePoolTemplate,
]


def is_wide(layer: Workload) -> TypeGuard[Conv]:
    """Whether it is a convolution whose window repays Winograd's algorithm on few channels."""
    return isinstance(layer, Conv) and WideWinogradTemplate.accepts(layer) and taps_of(layer) > 2


def template_of(layer: Workload, target: Target) -> ProgramTemplate[Any]:
    if is_wide(layer):
        return WideWinogradTemplate(layer, target)
    return next(each for each in _TEMPLATES if each.accepts(layer))(layer, target)


def buffers_of(
    program: Program, layer: Workload, source: Memory, own: Arguments[Memory], result: Memory
) -> Buffers:
    output = Output(program, result, layer.output_shape, layer.epilogue, own.operands)
    return Buffers((source,), own.constants, output, Sizes(program, layer))


class ChainTemplate(ProgramTemplate[Chain]):
    @staticmethod
    def accepts(workload: Workload) -> bool:
        return isinstance(workload, Chain)

    @abstractmethod
    def kernels(self, knobs: Knobs) -> Sequence[Candidate]:
        """One for each layer."""

    def pack_at(self, position: int, weights: Array, knobs: Knobs) -> Array:
        return self.kernels(knobs)[self._with_weights[position]].pack(weights)

    @functools.cached_property
    def _with_weights(self) -> list[int]:
        return [n for n, layer in enumerate(self.workload.layers) if layer.weight_shape]

    def arguments(self, buffers: Buffers) -> list[Arguments[Memory]]:
        """Each layer's weights and operands."""
        given = Arguments((), buffers.constants, tuple(buffers.output.operands), ())
        return self.workload.by_layer(given)
