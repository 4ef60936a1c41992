"""The compiler's steps one by one, for a program that runs no service."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tunery import plugins
from tunery.arrays import describe_arrays, read_npz
from tunery.cores import Cores
from tunery.errors import InputError, validated
from tunery.hardware import detect_hardware
from tunery.manifest import MANIFEST
from tunery.settings import lock_dir
from tunery.types import (
    JobRequest,
    Model,
    Samples,
    TuningOptions,
    TuningSummary,
    Verification,
)
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.imported import ImportedModel, import_source
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.pipeline import tune_model
from tunery_compiler.source import Source
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import Choice
from tunery_compiler.tuning.local_stores import RecordFile
from tunery_compiler.tuning.session import effort_for
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.check import check_artifact
from tunery_formats.model_files import read_in_place
from tunery_formats.shapes import pin_shape_sets

FilePath = str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]


def import_model(
    path: FilePath,
    *,
    params: FilePath | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    dtypes: Mapping[str, str] | None = None,
    threads: int | None = None,
    sample_inputs: FilePath | None = None,
    sample_outputs: FilePath | None = None,
) -> ImportedModel:
    """Read an ONNX file, or an MXNet symbol and its `params`, for this machine's CPU."""
    fields = {"model": "", "shapes": shapes, "dtypes": dtypes, "threads": threads}
    request = validated(JobRequest, fields)
    inputs, outputs = (Path(file) if file else None for file in (sample_inputs, sample_outputs))
    if outputs and not inputs:
        raise InputError(
            "invalid_samples", "sample_outputs needs the sample_inputs that gave them."
        )
    contents = read_in_place(Path(path), Path(params) if params else None)
    model = Model(id="", format=contents.format, inputs=contents.inputs, outputs=contents.outputs)
    pinned = pin_shape_sets(model, request, _samples(inputs, outputs) if inputs else None)
    hardware = detect_hardware()
    source = Source(Path(path), pinned, inputs, outputs, params=Path(params) if params else None)
    return import_source(source, Target(hardware, threads or hardware.cores))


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
    cores, progress = Cores(lock_dir()), _Progress(on_progress)
    summary = tune_model(model, chosen, records, options, cores, TuningSummary(), force, progress)
    histories = records.history([task.key for task in chosen])
    for task in chosen:
        effort = effort_for(task, options)
        if effort and effort not in histories[task.key].settled_at:
            records.add(task.subject.settled([effort]))
    return summary


def apply_history_best(model: ImportedModel, records: RecordFile) -> dict[Workload, Choice]:
    """For each workload, the kernel that the plan names, else its best record, else its default."""
    return model.evidence(records).choices()


def build(
    model: ImportedModel, choices: Mapping[Workload, Choice], directory: FilePath
) -> Verification:
    """Write the artifact. If it fails verification, this raises and `directory` is as it was."""
    if missing := [task.workload for task in model.tasks if task.workload not in choices]:
        raise InputError("invalid_request", f"No kernel is chosen for {missing[0]!r}.")
    target = model.program.target
    if any(choice.candidate.template.target != target for choice in choices.values()):
        raise InputError("invalid_request", "The kernels were chosen for another thread count.")
    folder, verdicts = Path(directory), list[Verification]()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as name:
        staging = Path(name)
        ours = {task.workload: choices[task.workload] for task in model.tasks}
        write_artifact(model.program, ours, staging)
        check_artifact(staging, model.cases, Cores(lock_dir()), verdicts.append)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)
    return verdicts[0]


def _samples(inputs: Path, outputs: Path | None) -> Samples:
    expected = describe_arrays(read_npz(outputs)) if outputs else None
    return Samples(id="", inputs=describe_arrays(read_npz(inputs)), outputs=expected)


class _Progress:
    def __init__(self, show: Callable[[TuningSummary], None] | None) -> None:
        self._show = show

    def stage(self, name: str) -> None:
        pass

    def tuning(self, summary: TuningSummary) -> None:
        if self._show:
            self._show(summary)

    def verification(self, result: Verification) -> None:
        pass
