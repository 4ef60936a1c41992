"""The compiler's steps one by one, for a program that runs no service."""

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tunery.arrays import describe_npz
from tunery.constants import CUDA, HOST, Precision
from tunery.documents import (
    JobRequest,
    Model,
    Samples,
    SearchProgress,
    TuningOptions,
    TuningSummary,
    Verification,
)
from tunery.documents.manifest import (
    GRAPH,
    LIBRARY,
    MANIFEST,
    NARROWED,
    NARROWED_DATA,
    PARAMS,
    RECORDS,
)
from tunery.errors import InputError, validated
from tunery.placing import check_output_folder, staged
from tunery_common import plugins
from tunery_common.cores import Cores
from tunery_common.gpus import detect_gpu
from tunery_common.hardware import detect_hardware
from tunery_common.target_options import (
    check_sizes_for_target,
    request_for_target,
    tuning_for_target,
)
from tunery_common.targets import NamedTarget, read_targets, unknown_target
from tunery_compiler.building.origin import origin_of
from tunery_compiler.frontend.source import Narrowing, Source
from tunery_compiler.importing import import_source
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.narrowing.driver import narrow
from tunery_compiler.pipeline import check_sample_outputs, verify, write_chosen
from tunery_compiler.target import Target
from tunery_compiler.tuning.driver import tune_model
from tunery_compiler.tuning.job import TuningJob, effort_for
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.records.history import Choice, ModelHistory
from tunery_compiler.tuning.records.local_stores import RecordFile
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Workload
from tunery_formats.calibration.local import load_calibration
from tunery_formats.model_files import read_in_place
from tunery_formats.shapes import resolve_shape_sets

FilePath = str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int | str | None]]


def import_model(
    path: FilePath,
    *,
    params: FilePath | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    open: bool = False,
    dtypes: Mapping[str, str] | None = None,
    target: str = HOST,
    threads: int | None = None,
    precision: Precision = "float32",
    calibration: FilePath | None = None,
    max_error: float | None = None,
    keep_float32: Sequence[str] = (),
    budget_s: float | None = None,
    on_progress: Callable[[SearchProgress], None] | None = None,
    sample_inputs: FilePath | None = None,
    sample_outputs: FilePath | None = None,
) -> ImportedModel:
    """Read an ONNX file, or an MXNet symbol and its `params`, to be compiled for `target`.

    With `calibration`, it searches for narrower precisions for up to `budget_s`, or 120 s.
    """
    fields = {"model": "", "shapes": shapes, "open": open, "dtypes": dtypes, "threads": threads}
    options = {
        "target": target,
        "precision": precision,
        "calibration": None if calibration is None else "",
        "max_error": max_error,
        "keep_float32": keep_float32,
        "tuning": {"budget_s": budget_s, "trials": 0},
    }
    named = _named_target(target)
    request = request_for_target(validated(JobRequest, fields | options), named)
    inputs, outputs = (Path(file) if file else None for file in (sample_inputs, sample_outputs))
    if outputs and not inputs:
        raise InputError(
            "invalid_samples", "sample_outputs needs the sample_inputs that gave them."
        )
    contents = read_in_place(Path(path), Path(params) if params else None)
    model = Model(id="", **contents.model_dump(exclude={"name", "files"}))
    shape_sets = resolve_shape_sets(model, request, _samples(inputs, outputs) if inputs else None)
    check_sizes_for_target(shape_sets, named)
    threads = threads or named.hardware.cores
    source = Source(
        Path(path), shape_sets, inputs, outputs, params=Path(params) if params else None
    )
    machine = Target(named.hardware, threads, named.setup, precision)
    if calibration is None:
        return _imported(source, machine)
    with tempfile.TemporaryDirectory() as scratch:
        files = load_calibration(Path(calibration), shape_sets, Path(scratch))
        narrowing = Narrowing(precision, files, request.max_error, request.keep_float32)
        imported = _imported(replace(source, narrowing=narrowing), machine)
        return _narrowed(imported, request.tuning, on_progress or _ignore)


def _imported(source: Source, target: Target) -> ImportedModel:
    model = import_source(source, target)
    return replace(model, origin=origin_of(model.source, target))


def _narrowed(
    model: ImportedModel, options: TuningOptions, report: Callable[[SearchProgress], None]
) -> ImportedModel:
    check_sample_outputs(model.source, model.cases, _ignore)
    cores, folder = _cores(), tempfile.TemporaryDirectory()
    with open_executor(model.program.target, cores) as executor:
        job = TuningJob(options, cores)
        narrowed = narrow(model, executor, job, Path(folder.name), _ignore, report)
    weakref.finalize(narrowed, folder.cleanup)  # `build` needs the file.
    return narrowed


def extract_tasks(model: ImportedModel) -> list[Task]:
    """The model's distinct workloads."""
    return list(model.tasks)


def tune(
    model: ImportedModel,
    records: RecordFile,
    options: TuningOptions | None = None,
    *,
    tasks: Sequence[Task] | None = None,
    force: bool = False,
    on_progress: Callable[[TuningSummary], None] | None = None,
) -> TuningSummary:
    """Tune those of `tasks`, or of all the model's, that `records` has not settled."""
    options, chosen = options or TuningOptions(), model.tasks if tasks is None else tasks
    plugins.check_tuner(options.tuner)
    if not set(chosen) <= set(model.tasks):
        raise InputError("invalid_request", "The tasks are not from extract_tasks of this model.")
    cores, target = _cores(), model.program.target
    options = tuning_for_target(options, target.named)
    with open_executor(target, cores) as executor:
        job = TuningJob(options, cores, force=force)
        tuned = tune_model(model, chosen, records, job, executor, _ignore, on_progress or _ignore)
    histories = records.history([task.key for task in chosen])
    for task in chosen:
        effort = effort_for(task, options)
        if effort and effort not in histories[task.key].settled_at:
            records.add(task.subject.settled([effort]))
    return tuned.summary


def apply_history_best(model: ImportedModel, records: RecordFile) -> dict[Workload, Choice]:
    """For each workload, the kernel that the plan names, else its best record, else its default."""
    return ModelHistory(model, records).choices()


def build(
    model: ImportedModel, choices: Mapping[Workload, Choice], directory: FilePath
) -> Verification:
    """Write the artifact. A failed verification, or a user's file in the way, replaces nothing."""
    if missing := [task.workload for task in model.tasks if task.workload not in choices]:
        raise InputError("invalid_request", f"No kernel is chosen for {missing[0]!r}.")
    target = model.program.target
    if any(choice.candidate.template.target != target for choice in choices.values()):
        raise InputError(
            "invalid_request", "The kernels were chosen for another target or thread count."
        )
    folder, verdicts = Path(directory), list[Verification]()
    narrowed = (NARROWED, NARROWED_DATA) if model.original else ()
    check_output_folder(folder, (LIBRARY, PARAMS, GRAPH, RECORDS, *narrowed, MANIFEST))
    folder.mkdir(parents=True, exist_ok=True)
    with (
        open_executor(target, _cores()) as executor,
        staged(folder, is_only_copy=True) as staging,
    ):
        ours = {task.workload: choices[task.workload] for task in model.tasks}
        writer = write_chosen(model, ours, staging)
        verify(writer, model.source, model.cases, executor, verdicts.append)
    return verdicts[0]


def _samples(inputs: Path, outputs: Path | None) -> Samples:
    expected = describe_npz(outputs) if outputs else None
    return Samples(id="", inputs=describe_npz(inputs), outputs=expected)


def _cores() -> Cores:
    # Not at the top: each job's child imports this module, and has no settings to read.
    from tunery_common.settings import lock_dir

    return Cores(lock_dir())


def _named_target(name: str) -> NamedTarget:
    from tunery_common.settings import targets_file

    if name == HOST:
        return NamedTarget(hardware=detect_hardware())
    if name == CUDA and (gpu := detect_gpu()):
        return NamedTarget(hardware=detect_hardware().launching(gpu))
    if name not in (targets := read_targets(targets_file())):
        raise unknown_target(name, [HOST, *targets])
    return targets[name]


def _ignore(_: object) -> None:
    pass
