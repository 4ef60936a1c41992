"""Finds out what a job has bought, and writes that into its artifact's manifest."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import psutil

from tunery.documents import Speed
from tunery.documents.manifest import PARAMS, Findings, KernelFigures
from tunery_common.processes import return_freed_memory
from tunery_compiler.building.artifact import read_manifest, write_artifact, write_manifest
from tunery_compiler.frontend.source import each_shape_set
from tunery_compiler.imported import ImportedModel
from tunery_compiler.measuring.executors import Venue
from tunery_compiler.measuring.race import Contest, Result, rounded
from tunery_compiler.packing.pack import Parcel
from tunery_compiler.tuning.records.history import Choice, Evidence
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.workloads import Workload

_COPIES_OF_WEIGHTS = 4  # One for each build, and two while ONNX Runtime loads.


def appraise(
    folder: Path,
    model: ImportedModel,
    evidence: Evidence,
    session: TuningSession,
    venue: Venue | None,
    parcel: Parcel,
) -> None:
    choices = evidence.choices()
    defaults = {task.workload: Choice(task.default, ()) for task in model.tasks}
    is_untuned = all(choices[w].candidate == default.candidate for w, default in defaults.items())
    # A job with no trials must stay quick, and building the defaults would add a third to it.
    slowdowns = None if session.summary.trials else _slowdowns_of_defaults(evidence)
    if venue is None:
        result = Result(not_compared="the target has no device")
    elif _COPIES_OF_WEIGHTS * (folder / PARAMS).stat().st_size > _free_memory(parcel.memory_cap):
        result = Result(not_compared="the worker has too little memory to hold both")
    else:
        result = _race(folder, model, None if is_untuned or slowdowns else defaults, venue)
    kernels = _kernels(model, choices, session, result.kernel_seconds)

    manifest = read_manifest(folder)
    manifest.latency_ms, manifest.speed = result.latency_ms or manifest.latency_ms, result.speed
    if manifest.latency_ms and (is_untuned or slowdowns):
        gain = 1.0 if is_untuned else _estimated_gain(model, kernels, slowdowns or {})
        manifest.speed.untuned_ms = rounded(gain * manifest.latency_ms)
        manifest.speed.tuning_gain = rounded(gain)
        manifest.speed.untuned_is_estimate = not is_untuned
    manifest.warnings = slower_than_peer(manifest.latency_ms, manifest.speed)
    manifest.findings = Findings(
        model_name=parcel.model_name,
        tuning=session.summary,
        curve=session.curve.points(),
        kernels=kernels,
        kernels_timed="alone" if result.kernel_seconds is None else "in the model",
        is_untuned=is_untuned,
    )
    write_manifest(folder, manifest)


def slower_than_peer(latency_ms: float | None, speed: Speed) -> list[str]:
    if speed.speedup is None or speed.speedup >= 1:
        return []
    return [
        f"ONNX Runtime is faster on this model: {speed.onnxruntime_ms:.3g} ms against "
        f"{latency_ms:.3g} ms. The artifact has {speed.speedup:.3g}x its speed."
    ]


def _slowdowns_of_defaults(evidence: Evidence) -> dict[Workload, float] | None:
    """By their records, for the workloads that have another kernel. None if one is not stored."""
    slowdowns, choices = {}, evidence.choices()
    for task in evidence.best:
        if (choice := choices[task.workload]).candidate != task.default:
            seconds = {record.config_id: record.seconds for record in evidence.records(task)}
            default_s, own_s = seconds.get(task.default.id), seconds.get(choice.candidate.id)
            if not (default_s and own_s):
                return None
            slowdowns[task.workload] = default_s / own_s
    return slowdowns


def _estimated_gain(
    model: ImportedModel, kernels: list[KernelFigures], slowdowns: Mapping[Workload, float]
) -> float:
    factors = {name: slowdowns.get(k.workload, 1) for k, name in model.program.kernels.items()}
    timed = [(each.ms, factors.get(each.kernel, 1)) for each in kernels if each.ms]
    return sum(ms * factor for ms, factor in timed) / sum(ms for ms, _ in timed) if timed else 1


def _free_memory(cap: int) -> int:
    return min(psutil.virtual_memory().available, cap - psutil.Process().memory_info().rss)


def _race(
    folder: Path, model: ImportedModel, defaults: Mapping[Workload, Choice] | None, venue: Venue
) -> Result:
    with contextlib.ExitStack() as stack:
        untuned = None
        if defaults:
            untuned = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_artifact(model.program, defaults, untuned)
        first = next(stack.enter_context(contextlib.closing(each_shape_set(model.source))))
        return_freed_memory()
        return venue.race(Contest(folder, untuned, first.model, model.cases[0].inputs))


def _kernels(
    model: ImportedModel,
    choices: Mapping[Workload, Choice],
    session: TuningSession,
    seconds: Mapping[str, float] | None,
) -> list[KernelFigures]:
    """With no `seconds` from within the model, a kernel's time is that of its record."""
    workloads = {name: kernel.workload for kernel, name in model.program.kernels.items()}
    tasks = {task.workload: task for task in model.tasks}
    calls = Counter(call.kernel for call in model.program.functions[0].variant.calls)
    found = []
    for name, count in calls.items():
        figures, own_s = KernelFigures(kernel=name), seconds and seconds.get(name)
        if workload := workloads.get(name):
            choice = choices[workload]
            figures.operations = workload.operations and count * workload.operations
            figures.workload, figures.template = workload.label, choice.candidate.template.name
            figures.origin = session.origin_of(tasks[workload])
            if record := choice.record:
                figures.tuner = record.tuner
                own_s = count * (record.seconds or 0) if seconds is None else own_s
        figures.ms = rounded(1000 * own_s) if own_s else None
        found.append(figures)
    return sorted(found, key=lambda figures: -(figures.ms or 0))
