"""`tunery compile`: the same client steps, against a server or a private service."""

import contextlib
import json
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from tunery.client.client import Client, check_targets, with_model
from tunery.client.job_errors import GateError, JobFailedError
from tunery.documents import Job, JobRequest
from tunery.documents.manifest import REPORT
from tunery.documents.releases import SUPERSEDED
from tunery.errors import ConflictError, TuneryError
from tunery.placing import check_job_folder
from tunery_cli.connection import connect
from tunery_cli.options import name_sole_input
from tunery_cli.progress import Progress, show_progress
from tunery_cli.statuses import status_of
from tunery_cli.summaries import summary
from tunery_cli.tables import printable


@dataclass(frozen=True)
class CompileOptions:
    files: Sequence[Path]
    calibration: Path | None
    pin: Path | None
    sample_inputs: Path | None
    sample_outputs: Path | None
    request: JobRequest  # Without its target and the ids of its uploads.
    targets: Sequence[str]
    output: Path

    def folder_of(self, target: str) -> Path:
        return self.output / target if self.targets[1:] else self.output


def run_compile(options: CompileOptions, server: str | None, as_json: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for target in options.targets:
        check_job_folder(options.folder_of(target), options.files, bool(options.calibration))
    with connect(server) as client, show_progress() as show:
        request, release, refusal = _uploaded(client, options, show), options.request.release, None
        if release and options.targets[1:]:
            alone = request.model_copy(update={"release": None})
            jobs = _run(client, alone, options.targets, show)
            refusal = _release_together(client, release, list(jobs.values()))
        else:
            jobs = _run(client, request, options.targets, show)
        errors = {
            target: _deliver(client, job, options, target, show) for target, job in jobs.items()
        }

    if as_json:
        documents = [json.loads(job.model_dump_json()) for job in jobs.values()]
        click.echo(json.dumps(documents if options.targets[1:] else documents[0], indent=2))
    elif succeeded := [target for target, job in jobs.items() if job.state == "succeeded"]:
        click.echo(
            "\n\n".join(_summary(jobs[t], options.folder_of(t), errors[t]) for t in succeeded)
        )
    for target, job in jobs.items():
        about = f"{target}: " if options.targets[1:] else ""
        for warning in job.warnings:
            click.echo(f"Warning: {about}{warning}", err=True)
        if error := errors[target]:
            click.echo(f"Error: {about}{printable(error.message)}", err=True)
    if refusal:
        click.echo(f"Error: {printable(refusal.message)}", err=True)
    if statuses := [status_of(error) for error in (*errors.values(), refusal) if error]:
        raise SystemExit(min(statuses))  # A gate's, only if nothing worse has happened.


def _uploaded(client: Client, options: CompileOptions, show: Progress) -> JobRequest:
    pin = client.upload_pin(options.pin).id if options.pin else None
    calibration = None
    if options.calibration:
        check_targets(client, options.request, options.targets)
        on_progress = show.transfer("uploading calibration data")
        calibration = client.upload_calibration(options.calibration, on_progress=on_progress).id
    model = client.upload_model(*options.files, on_progress=show.transfer("uploading"))
    request = with_model(name_sole_input(options.request, model), model)
    request.pin, request.calibration = pin, calibration
    if options.sample_inputs:
        request.samples = client.upload_samples(options.sample_inputs, options.sample_outputs).id
    return request


def _run(
    client: Client, request: JobRequest, targets: Sequence[str], show: Progress
) -> dict[str, Job]:
    """If one target is refused, or on Ctrl-C, no job is left running."""
    jobs: dict[str, Job] = {}
    try:
        for target in targets:
            jobs[target] = client.submit(request.model_copy(update={"target": target}))
    except BaseException:
        _cancel(client, jobs)
        raise
    try:
        for target, job in jobs.items():
            on_progress = show.job(target if targets[1:] else "")
            jobs[target] = job if job.finished else client.wait(job.id, on_progress)
    except KeyboardInterrupt:
        _cancel(client, jobs)
    return jobs


def _cancel(client: Client, jobs: dict[str, Job]) -> None:
    for target, job in reversed(jobs.items()):  # Or the next would start in its place.
        with contextlib.suppress(ConflictError):  # It has ended.
            client.cancel(job.id)
        jobs[target] = client.job(job.id)


def _release_together(client: Client, name: str, jobs: list[Job]) -> TuneryError | None:
    """As one version, or not at all. Each job then tells of it as a job for one target would."""
    for job in jobs:
        job.release = name
    if any(job.state != "succeeded" or job.failed_gates for job in jobs):
        return None
    try:
        version = client.promote(name, *(job.id for job in jobs), if_newer=True).version
    except TuneryError as error:
        if error.code != SUPERSEDED:
            return error
        jobs[0].warnings.append(error.message)
    else:
        for job in jobs:
            job.release_version = version
    return None


def _deliver(
    client: Client, job: Job, options: CompileOptions, target: str, show: Progress
) -> TuneryError | None:
    if job.state != "succeeded":
        return JobFailedError(job)
    if job.failed_gates:
        return GateError(job, job.failed_gates)
    try:
        client.download(job.id, options.folder_of(target), on_progress=show.transfer("downloading"))
    except TuneryError as error:
        return error
    return None


def _summary(job: Job, folder: Path, error: TuneryError | None) -> str:
    if error:
        held = "held back by a gate" if isinstance(error, GateError) else "not downloaded"
        return summary(job, ("Artifact", f"{held}. To look at it: tunery download {job.id} -o DIR"))
    return summary(job, ("Artifact", str(folder)), ("Report", str(folder / REPORT)))
