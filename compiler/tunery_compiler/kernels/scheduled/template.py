"""Templates that are TVM schedules of a workload's plain definition."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, te, tirx

from tunery_compiler.kernels.scheduled import definitions
from tunery_compiler.kernels.template import Knobs, Template, Work
from tunery_compiler.target import Target
from tunery_compiler.tir.program import as_index
from tunery_compiler.tir.sums import Sums
from tunery_compiler.workloads import Shape

SCHEDULED = "tunery.scheduled"  # Marks a function that needs all of TVM's lowering.
ON_GPU = "tunery.on_gpu"  # And one of those whose loops are a GPU's threads.


class DefinedTemplate(Template[Work]):
    """It starts from tensor expressions, to which the workload's epilogue is added."""

    def define(self, knobs: Knobs) -> list[Any]:
        """Tensor expressions: the inputs, the packed weights if there are any, and the result."""
        return definitions.define(self.workload, self.sums)

    @property
    def sums(self) -> Sums:
        gpu = self.target.hardware.gpu
        return Sums("fast" if gpu is None else "slow" if gpu.api == "cuda" else "absent")

    @abstractmethod
    def scheduled(self, knobs: Knobs) -> Any: ...

    def unscheduled(self, knobs: Knobs) -> Any:
        *arguments, result = self.define(knobs)
        return te.create_prim_func([*arguments, *definitions.with_epilogue(self.workload, result)])

    def function(self, name: str, shapes: Sequence[Shape], knobs: Knobs) -> Any:
        inner = within_threads(self.scheduled(knobs), self.target)
        parameters, views, dtype = [], [], self.workload.dtype
        for number, (shape, tensor) in enumerate(zip(shapes, inner.params, strict=True)):
            sizes = [as_index(size) for size in shape]
            parameters.append(tirx.decl_buffer(sizes, dtype, f"tensor{number}", layout=None))
            views.append(tirx.DeclBuffer(tensor, data=parameters[-1].data))
        attributes = dict(inner.attrs) | {"global_symbol": name, SCHEDULED: True}
        attributes |= {ON_GPU: True} if self.target.is_gpu else {}
        return tirx.PrimFunc(parameters, tirx.SeqStmt([*views, inner.body])).with_attrs(attributes)


class ScheduleTemplate(DefinedTemplate[Work]):
    """The base of outside templates."""

    @abstractmethod
    def schedule(self, schedule: Any, knobs: Knobs) -> None:
        """Transform a `tvm.s_tir.Schedule` of the definition."""

    def scheduled(self, knobs: Knobs) -> Any:
        schedule = s_tir.Schedule(self.unscheduled(knobs), seed=1)
        self.schedule(schedule, knobs)
        return schedule.mod["main"]


def within_threads(function: Any, target: Target) -> Any:
    """For one thread there must be no parallel loop, which would start a thread pool."""
    if target.threads > 1:
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _serial)))


def _serial(loop: Any) -> Any:
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    return tirx.For(
        loop.loop_var,
        loop.min,
        loop.extent,
        tirx.ForKind.SERIAL,
        loop.body,
        annotations=loop.annotations,
        step=loop.step,
    )
