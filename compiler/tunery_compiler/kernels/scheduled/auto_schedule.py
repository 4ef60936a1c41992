"""MetaSchedule's traces as the knobs of a template.

A trace is a *sketch*, which TVM's rules derive from the workload, and a decision at each of its
sampling steps. A record holds the sketch's number and the decisions, and so no instructions: those
could bring code of their own into a library.
"""

import functools
from collections.abc import Iterable
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tunery_compiler.kernels.scheduled.template import ScheduleTemplate
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.workloads import Chain, Workload

_SKETCH = "sketch"
_TILE, _CHOICE = "SamplePerfectTile", "SampleCategorical"
_KNOB_NAMES = {_TILE: "tile", _CHOICE: "choice", "SampleComputeLocation": "location"}


class AutoScheduleTemplate(ScheduleTemplate[Workload]):
    name = "metaschedule"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return not (workload.symbols or workload.is_quantised or isinstance(workload, Chain))

    def space(self) -> Iterable[Knobs]:
        """It is too large to list. The `metaschedule` tuner samples it."""
        return []

    def admits(self, knobs: Knobs) -> bool:
        """Whether stored knobs are those of a trace of this workload."""
        if (key := frozenset(knobs.items())) not in self._verdicts:
            try:
                self._verdicts[key] = self.knobs_of(self.replay(knobs)) == knobs
            except (LookupError, ValueError, RuntimeError):
                self._verdicts[key] = False
        return self._verdicts[key]

    def schedule(self, schedule: Any, knobs: Knobs) -> None:
        context, sketches = self._design
        sketch = dict(enumerate(sketches))[knobs[_SKETCH]]
        decisions = {step: _decision(step, name, knobs) for name, step in _sampling_steps(sketch)}
        s_tir.Trace(sketch.insts, decisions).apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        if not all(step.apply(schedule) for step in context.space_generator.postprocs):
            raise ValueError("MetaSchedule rejects these decisions.")

    def replay(self, knobs: Knobs) -> Any:
        schedule = s_tir.Schedule(self._design[0].mod, seed=1)
        self.schedule(schedule, knobs)
        return schedule

    def knobs_of(self, schedule: Any) -> Knobs:
        trace = schedule.trace.simplified(remove_postproc=True)
        outlines = [_outline(sketch) for sketch in self._design[1]]
        knobs = {_SKETCH: outlines.index(_outline(trace))}
        for name, step in _sampling_steps(trace):
            decision = trace.get_decision(step)
            if step.kind.name == _TILE:
                knobs |= {f"{name}.{level}": int(size) for level, size in enumerate(decision)}
            else:
                knobs[name] = int(decision)
        return knobs

    def sketches(self) -> list[Any]:
        """As schedules, from which a search samples."""
        return self.context(seed=1).generate_design_space()

    def context(self, seed: int, strategy: Any = None, threads: int = 1) -> Any:
        mutators = {
            mutator: chance
            for mutator, chance in meta_schedule.Mutator.create(self._kind).items()
            # This one rewrites a sketch's instructions.
            if not isinstance(mutator, meta_schedule.mutator.MutateParallel)
        }
        generator = meta_schedule.space_generator.PostOrderApply(
            sch_rules=self._rules(),
            postprocs=meta_schedule.Postproc.create(self._kind),
            mutator_probs=mutators,
        )
        module = tvm.IRModule({"main": self.unscheduled({})})
        # From sm_80 on, TVM would add sketches with asynchronous copies, which no test can run.
        plain = {"arch": "sm_75"} if "arch" in self.target.tvm else {}
        target = tvm.target.Target(self.target.tvm | plain)
        # TuneContext's own constructor imports every target's intrinsics, which takes 15 s.
        api, quiet = meta_schedule._ffi_api, lambda *_: None
        context = api.TuneContext(module, target, generator, strategy, "main", threads, seed, quiet)
        api.TuneContextInitialize(context)
        return context

    @property
    def _kind(self) -> str:
        """TVM's plain rules for CUDA serve every GPU, and those for LLVM every CPU."""
        return "cuda" if self.target.is_gpu else "llvm"

    def _rules(self) -> list[Any]:
        rules, kinds = meta_schedule.ScheduleRule.create(self._kind), meta_schedule.schedule_rule
        if self.workload.operator != "attention":
            return list(rules)
        # With its four reductions, the rules that move blocks often fail, or give wrong results.
        moving = (kinds.AutoInline, kinds.AddRFactor, kinds.RandomComputeLocation)
        return [rule for rule in rules if not isinstance(rule, moving)]

    @functools.cached_property
    def _verdicts(self) -> dict[frozenset[tuple[str, int]], bool]:
        return {}

    @functools.cached_property
    def _design(self) -> tuple[Any, list[Any]]:
        traces = [sketch.trace.simplified(remove_postproc=True) for sketch in self.sketches()]
        return self.context(seed=1), traces


def _sampling_steps(trace: Any) -> list[tuple[str, Any]]:
    steps = [step for step in trace.insts if step.kind.name in _KNOB_NAMES]
    return [(f"{_KNOB_NAMES[step.kind.name]}{n}", step) for n, step in enumerate(steps)]


def _outline(trace: Any) -> list[str]:
    """A trace's instructions without their decisions."""
    return list(s_tir.Trace(trace.insts, {}).as_python())


def _decision(step: Any, name: str, knobs: Knobs) -> int | list[int]:
    if step.kind.name == _TILE:
        levels, largest_innermost = map(int, step.attrs)
        sizes = [knobs[f"{name}.{level}"] for level in range(levels)]
        if min(sizes) < 1 or 0 < largest_innermost < sizes[-1]:
            raise ValueError(f"{name} is out of range.")
        return sizes
    if step.kind.name == _CHOICE and not 0 <= knobs[name] < len(step.attrs[0]):
        raise ValueError(f"{name} is out of range.")
    return knobs[name]
