"""The base of the templates that are one product, of whatever types have a microkernel."""

import functools

from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import ProgramTemplate, Tile, Work
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload


class GemmTemplate(ProgramTemplate[Work]):
    @classmethod
    def takes_types(cls, workload: Workload, target: Target) -> bool:
        return microkernel_for(workload, target) is not None

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        found = microkernel_for(self.workload, self.target)
        assert found is not None
        return found

    def tile_of(self, knobs: Knobs) -> Tile:
        return Tile(knobs["rows"], knobs["vectors"], knobs["block"])
