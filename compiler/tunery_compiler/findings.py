"""Finds out what a job has bought: its speed beside its rivals, and kernel by kernel."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import psutil

from tunery.documents.manifest import PARAMS, Findings, KernelFigures
from tunery_common.processes import return_freed_memory
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.manifest import ManifestWriter
from tunery_compiler.frontend.source import each_shape_set
from tunery_compiler.measuring.artifact_race import (
    SLOWEST_RACED_S,
    ArtifactRace,
    RaceResult,
    rounded,
    slower_than_peer,
)
from tunery_compiler.measuring.executor import Executor
from tunery_compiler.packing.pack import PackOptions
from tunery_compiler.slowness import generic_kernels
from tunery_compiler.tuning.driver import TuningResult
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.records.history import ModelHistory
from tunery_compiler.workloads import Workload

_COPIES_OF_WEIGHTS = 4  # One for each build, and two while ONNX Runtime loads.


def add_findings(
    writer: ManifestWriter,
    model: ImportedModel,
    tuned: TuningResult,
    executor: Executor | None,
    packing: PackOptions,
) -> None:
    folder, is_untuned = writer.folder, tuned.history.selection() == model.defaults
    # A job with no trials must stay quick, and building the defaults would add a third to it.
    slowdowns = None if tuned.summary.trials else _slowdowns_of_defaults(tuned.history)
    if executor is None:
        result = RaceResult(not_compared="the target has no device")
    elif (run_s := (writer.manifest.latency_ms or 0) / 1000) > SLOWEST_RACED_S:
        result = RaceResult(
            not_compared=f"one run takes {run_s:.0f} s, which is too long for a race"
        )
    elif _COPIES_OF_WEIGHTS * (folder / PARAMS).stat().st_size > _free_memory(packing.memory_cap):
        result = RaceResult(not_compared="the worker has too little memory to hold both")
    else:
        result = _race(folder, model, executor, with_defaults=not (is_untuned or slowdowns))
    kernels = _kernels(model, tuned, result.kernel_seconds)

    latency_ms, speed = result.latency_ms or writer.manifest.latency_ms, result.speed
    speed.input_shapes = writer.manifest.speed.input_shapes
    if latency_ms and (is_untuned or slowdowns):
        gain = 1.0 if is_untuned else _estimated_gain(model, kernels, slowdowns or {})
        speed.untuned_ms, speed.tuning_gain = rounded(gain * latency_ms), rounded(gain)
        speed.untuned_is_estimate = not is_untuned
    findings = Findings(
        model_name=packing.model_name,
        tuning=tuned.summary,
        curve=tuned.curve,
        kernels=kernels,
        kernels_timed="alone" if result.kernel_seconds is None else "in the model",
        is_untuned=is_untuned,
    )
    writer.add_findings(latency_ms, speed, findings)
    slowness = slower_than_peer(latency_ms, speed)
    if latency_ms and result.kernel_seconds:
        calls = model.program.calls(tuned.history.selection())
        slowness += generic_kernels(result.kernel_seconds, latency_ms, calls, model.source)
    if slowness:
        writer.add_warning(" ".join(slowness))


def _slowdowns_of_defaults(history: ModelHistory) -> dict[Workload, float] | None:
    """By their records, for the workloads that have another kernel. None if one is not stored."""
    slowdowns, choices = {}, history.choices()
    for task in history.best:
        if (choice := choices[task.workload]).candidate != task.default:
            seconds = {record.config_id: record.seconds for record in history.records(task)}
            default_s, own_s = seconds.get(task.default.id), seconds.get(choice.candidate.id)
            if not (default_s and own_s):
                return None
            slowdowns[task.workload] = default_s / own_s
    return slowdowns


def _estimated_gain(
    model: ImportedModel, kernels: list[KernelFigures], slowdowns: Mapping[Workload, float]
) -> float:
    factors = {  # A chain that is no longer fused has its gain through its layers.
        name: slowdowns.get(kernel.chain or kernel.workload) or slowdowns.get(kernel.workload, 1)
        for kernel, name in model.program.kernels.items()
    }
    timed = [(each.ms, factors.get(each.kernel, 1)) for each in kernels if each.ms]
    return sum(ms * factor for ms, factor in timed) / sum(ms for ms, _ in timed) if timed else 1


def _free_memory(cap: int) -> int:
    return min(psutil.virtual_memory().available, cap - psutil.Process().memory_info().rss)


def _race(
    folder: Path, model: ImportedModel, executor: Executor, with_defaults: bool
) -> RaceResult:
    with contextlib.ExitStack() as stack:
        untuned = None
        if with_defaults:
            untuned = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_artifact(model.program, model.defaults, untuned)
        uploaded = each_shape_set(model.original or model.source)
        first = next(stack.enter_context(contextlib.closing(uploaded)))
        return_freed_memory()
        return executor.race(ArtifactRace(folder, untuned, first.model, model.cases[0].inputs))


def _kernels(
    model: ImportedModel,
    tuned: TuningResult,
    seconds: Mapping[str, float] | None,
) -> list[KernelFigures]:
    """With no `seconds` from within the model, a kernel's time is that of its record."""
    workloads = {name: kernel.workload for kernel, name in model.program.kernels.items()}
    choices = tuned.history.choices()
    calls = Counter(call.kernel for call in model.program.calls(tuned.history.selection()))
    found = []
    for name, count in calls.items():
        figures, own_s = KernelFigures(kernel=name), seconds and seconds.get(name)
        if workload := workloads.get(name):
            choice = choices[workload]
            figures.operations = workload.operations and count * workload.operations
            figures.workload, figures.template = workload.label, choice.candidate.template.name
            figures.origin = tuned.origins[workload]
            if record := choice.record:
                figures.tuner = record.tuner
                own_s = count * (record.seconds or 0) if seconds is None else own_s
        figures.ms = rounded(1000 * own_s) if own_s else None
        found.append(figures)
    return sorted(found, key=lambda figures: -(figures.ms or 0))
