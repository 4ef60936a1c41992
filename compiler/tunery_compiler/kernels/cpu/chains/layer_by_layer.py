"""A chain that is not fused.

Only a trial runs this kernel, which has the layers' defaults. A model calls the layers' own.
"""

import functools

from tunery_compiler.kernels.bandwidth import L3_BYTES_PER_CYCLE
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.chains.layers import ChainTemplate, buffers_of, template_of
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Buffers, ProgramTemplate
from tunery_compiler.tir.program import Program
from tunery_compiler.workloads.dims import typical


class LayerByLayerTemplate(ChainTemplate):
    name = "layer_by_layer"
    version = 1

    def space(self) -> list[Knobs]:
        return [{}]

    def kernels(self, knobs: Knobs) -> list[Candidate]:
        return self._defaults

    @functools.cached_property
    def _defaults(self) -> list[Candidate]:
        templates = (template_of(layer, self.target) for layer in self.workload.layers)
        return [Candidate(template, template.favourite) for template in templates]

    def estimate(self, knobs: Knobs) -> float:
        """A result that crowds the cache is fetched to be written, and again to be read."""
        threads = self.target.concurrency
        shares = (size // threads for size in self._sizes)
        moved = sum(2 * 4 * size for size in shares if self.target.outgrows_cache(2 * size))
        return sum(kernel.cycles for kernel in self._defaults) + moved / L3_BYTES_PER_CYCLE

    def emit(self, program: Program, buffers: Buffers, knobs: Knobs) -> None:
        # They take turns, as a model's buffers do.
        spare = [program.scratch("result", max(self._sizes)) for _ in range(2)]
        between = [spare[n % 2] for n in range(len(self._sizes))]
        for kernel, source, own, result in zip(
            self._defaults,
            [*buffers.inputs, *between],
            self.arguments(buffers),
            [*between, buffers.output.memory],
            strict=True,
        ):
            template = kernel.template
            assert isinstance(template, ProgramTemplate)
            layer = buffers_of(program, template.workload, source, own, result)
            template.emit(program, layer, template.settings.complete(kernel.knobs))

    @property
    def _sizes(self) -> list[int]:
        """Of the results between the layers."""
        return [typical(layer.signature.outputs[0].size) for layer in self.workload.layers[:-1]]
