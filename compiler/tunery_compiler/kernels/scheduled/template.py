"""Templates that are TVM schedules of a workload's plain definition."""

from abc import abstractmethod
from typing import Any

from tvm import s_tir, te, tirx

from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.scheduled import definitions
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.kernels.template import Template, Work
from tunery_compiler.tir.functions import ON_GPU, SCHEDULED, within_threads
from tunery_compiler.tir.program import as_index
from tunery_compiler.tir.sums import Sums
from tunery_compiler.workloads.signature import Signature


class DefinedTemplate(Template[Work]):
    """It starts from tensor expressions, to which the workload's epilogue is added."""

    def define(self, knobs: Knobs) -> list[Any]:
        """Tensor expressions: the inputs, the packed weights if there are any, and the result."""
        return definitions.define(self.workload, self.sums, self.computes_in)

    @property
    def computes_in(self) -> str:
        """The type of the sums in the microkernel for the workload's types."""
        microkernel = microkernel_for(self.workload, self.target)
        assert microkernel is not None
        return microkernel.sums

    @property
    def sums(self) -> Sums:
        gpu = self.target.hardware.gpu
        return Sums("fast" if gpu is None else "slow" if gpu.api == "cuda" else "absent")

    @abstractmethod
    def scheduled(self, knobs: Knobs) -> Any: ...

    def unscheduled(self, knobs: Knobs) -> Any:
        *arguments, result = self.define(knobs)
        return te.create_prim_func([*arguments, *definitions.with_epilogue(self.workload, result)])

    def function(self, name: str, signature: Signature, knobs: Knobs) -> Any:
        inner = within_threads(self.scheduled(knobs), self.target)
        parameters, views = [], []
        for number, (given, tensor) in enumerate(zip(signature, inner.params, strict=True)):
            sizes = [as_index(size) for size in given.shape]
            parameters.append(tirx.decl_buffer(sizes, given.dtype, f"tensor{number}", layout=None))
            views.append(tirx.DeclBuffer(tensor, data=parameters[-1].data))
        attributes = dict(inner.attrs) | {"global_symbol": name, SCHEDULED: True}
        attributes |= {ON_GPU: True} if self.target.is_gpu else {}
        return tirx.PrimFunc(parameters, tirx.SeqStmt([*views, inner.body])).with_attrs(attributes)


class ScheduleTemplate(DefinedTemplate[Work]):
    """The base of plug-ins' templates."""

    @abstractmethod
    def schedule(self, schedule: Any, knobs: Knobs) -> None:
        """Transform a `tvm.s_tir.Schedule` of the definition."""

    def scheduled(self, knobs: Knobs) -> Any:
        schedule = s_tir.Schedule(self.unscheduled(knobs), seed=1)
        self.schedule(schedule, knobs)
        return schedule.mod["main"]
