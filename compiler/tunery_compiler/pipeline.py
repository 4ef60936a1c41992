"""The compiler's path from a model to a verified artifact."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tunery.arrays import shapes_of
from tunery.documents import Check, SearchProgress, TuningSummary, Verification
from tunery.documents.manifest import NARROWED, NARROWED_DATA
from tunery.documents.waiting import WAITING_FOR_DEVICE
from tunery.errors import TuneryError
from tunery_common.cores import Cores
from tunery_common.hardware import detect_hardware
from tunery_common.records import Lookup
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.manifest import ManifestWriter, read_manifest
from tunery_compiler.building.origin import origin_of
from tunery_compiler.cases import case_of
from tunery_compiler.findings import add_findings
from tunery_compiler.frontend.source import Source, each_shape_set
from tunery_compiler.importing import import_source
from tunery_compiler.measuring.execution import LoadedModel, answers_of
from tunery_compiler.measuring.executor import Executor, LocalExecutor
from tunery_compiler.measuring.loop_check import require_loops_to_end
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.narrowing.driver import narrow, narrowed_source
from tunery_compiler.packing.pack import PackOptions, pack
from tunery_compiler.target import Target
from tunery_compiler.tuning.driver import tune_model
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.records.history import Choice, selection_of
from tunery_compiler.tuning.records.pins import pinned_store
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.verification.check import check_outputs
from tunery_compiler.verification.reference import Case
from tunery_compiler.workloads import Workload


class Listener(Protocol):
    def stage(self, name: str) -> None: ...

    def search(self, progress: SearchProgress) -> None: ...

    def tuning(self, summary: TuningSummary) -> None: ...

    def verification(self, result: Verification) -> None: ...


def compile_model(
    source: Source,
    target: Target,
    folder: Path,
    *,
    store: RecordStore,
    job: TuningJob,
    listener: Listener,
    packing: PackOptions | None = None,
) -> list[Lookup]:
    """Write the artifact into `folder`. Returns what was found for its plan and its workloads."""
    stages = _Stages(listener)
    stages.enter("importing")
    with open_executor(target, job.cores, stages.show_waiting) as executor:
        model = import_source(source, target)
        model = replace(model, origin=origin_of(model.source, target, job.options, job.force))
        if source.narrowing:
            check_sample_outputs(model.source, model.cases, listener.verification)
            folder.mkdir(parents=True, exist_ok=True)
            model = narrow(model, executor, job, folder, stages.enter, listener.search)
        if source.pin:
            store = pinned_store(source.pin, model.tasks)

        if model.accuracy:
            job = replace(job, used_s=model.accuracy.seconds)
        tuned = tune_model(model, model.tasks, store, job, executor, stages.enter, listener.tuning)

        stages.enter("building")
        writer = write_chosen(model, tuned.history.choices(), folder)

        stages.enter("verifying")
        verify(writer, model.source, model.cases, executor, listener.verification)

        if packing:
            stages.enter("racing")
            add_findings(writer, model, tuned, executor, packing)
            stages.enter("packing")
            pack(writer, target.hardware, packing.runtime, packing.job)
    return tuned.history.lookups()


def verify_again(
    source: Source,
    target: Target,
    folder: Path,
    cores: Cores,
    listener: Listener,
    packing: PackOptions,
) -> None:
    """Check a stored artifact against other samples."""
    stages, writer = _Stages(listener), ManifestWriter(folder, read_manifest(folder))
    stages.enter("verifying")
    with open_executor(target, cores, stages.show_waiting) as executor:
        if NARROWED in writer.manifest.files:
            if source.sample_outputs:
                check_sample_outputs(source, _cases(source), listener.verification)
            source = narrowed_source(source, folder / NARROWED)
        verify(writer, source, _cases(source), executor, listener.verification)
    stages.enter("packing")
    pack(writer, target.hardware, packing.runtime, packing.job)


def _cases(source: Source) -> list[Case]:
    return [case_of(single) for single in each_shape_set(source)]


def write_chosen(
    model: ImportedModel, choices: Mapping[Workload, Choice], folder: Path
) -> ManifestWriter:
    records = (record for choice in choices.values() for record in choice.evidence)
    writer = write_artifact(model.program, selection_of(choices), folder, list(records))
    if model.origin:
        writer.add_origin(model.origin)
    if model.accuracy:
        writer.add_accuracy(model.accuracy)
    for name in (NARROWED, NARROWED_DATA) if model.original else ():
        if (file := model.source.model.with_name(name)).exists():
            if file != folder / name:
                shutil.copyfile(file, folder / name)
            writer.add_file(name)
    return writer


def verify(
    writer: ManifestWriter,
    source: Source,
    cases: Sequence[Case],
    executor: Executor | None,
    report: Callable[[Verification], None],
) -> None:
    inputs = [each.inputs for case in cases for each in case.at_every_size]
    if executor:
        if isinstance(executor, LocalExecutor):  # A device's calls have their own deadline.
            require_loops_to_end(writer.folder, cases)
        answers, latency_ms, device = executor.execute(writer.folder, inputs)
        in_float16 = writer.manifest.target.precision == "float16"
        check, failure = check_outputs(answers, source, cases, in_float16)
        verification, subject = Verification(**dict(check), device=device), "The compiled model"
    else:
        # The artifact cannot be run. A build for this machine still shows a fault of the graph's.
        (check, failure), latency_ms = _check_on_host(source, cases), None
        verification = Verification(host_check=check)
        subject = "The model, built for the worker's CPU,"
    report(verification)
    if failure:
        raise TuneryError("verification_failed", f"{subject} {failure} Nothing was published.")
    writer.add_verification(verification, latency_ms, shapes_of(inputs[0]))


def check_sample_outputs(
    source: Source, cases: Sequence[Case], report: Callable[[Verification], None]
) -> None:
    """A narrowed artifact does not give them, but the model that it is made from must."""
    if source.sample_outputs:
        check, failure = _check_on_host(source, cases)
        if failure:
            report(Verification(host_check=check))
            message = f"The model, built in float32, {failure} Nothing was published."
            raise TuneryError("verification_failed", message)


def _check_on_host(source: Source, cases: Sequence[Case]) -> tuple[Check, str | None]:
    for_host = import_source(source, Target(detect_hardware(), threads=1), cases)
    inputs = [each.inputs for case in cases for each in case.at_every_size]
    with tempfile.TemporaryDirectory() as name:
        write_artifact(for_host.program, for_host.defaults, Path(name))
        require_loops_to_end(Path(name), cases)
        answers = answers_of(LoadedModel(Path(name)), inputs)
    return check_outputs(answers, source, cases, in_float16=False)


class _Stages:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._current = listener, ""

    def enter(self, name: str) -> None:
        self._current = name
        self._listener.stage(name)

    def show_waiting(self, is_waiting: bool) -> None:
        self._listener.stage(WAITING_FOR_DEVICE if is_waiting else self._current)
