"""`tunery compile`: the same client steps, against a server or a private service."""

import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import click

from tunery.client import Client
from tunery.errors import InputError, TuneryError, quoted
from tunery.types import Job, JobRequest, Model
from tunery_cli.connection import connect
from tunery_cli.options import UNNAMED, writing_to
from tunery_cli.progress import show_progress

_Value = TypeVar("_Value")


def compile_files(
    files: Sequence[Path],
    request: JobRequest,
    sample_inputs: Path | None,
    sample_outputs: Path | None,
    pin: Path | None,
    output: Path,
    server: str | None,
    as_json: bool,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _check_writable(output)
    with connect(server) as client:
        if pin:
            request.pin = client.upload_pin(pin).id
        model = client.upload_model(*files)
        request.model = model.id
        assert isinstance(request.shapes, list) and request.dtypes is not None
        request.shapes = [_named(shapes, model, "--shape") for shapes in request.shapes]
        request.dtypes = _named(request.dtypes, model, "--dtype")
        if sample_inputs:
            request.samples = client.upload_samples(sample_inputs, sample_outputs).id
        job = _wait(client, client.submit(request), request)
        if job.state == "succeeded":
            with writing_to(output):
                client.download(job.id, output)
    if as_json:
        click.echo(job.model_dump_json(indent=2))
    if job.error:
        raise job.error.as_exception()
    if job.state == "cancelled":
        raise TuneryError("cancelled", "The job was cancelled. What it had measured is kept.")
    if not as_json:
        click.echo(_summary(job, output))


def _named(values: dict[str, _Value], model: Model, option: str) -> dict[str, _Value]:
    if UNNAMED not in values:
        return values
    names = [spec.name for spec in model.inputs]
    if len(names) != 1:
        raise InputError(
            "unknown_input",
            f"The model's inputs are {quoted(names)}. Say which one is meant: {option} NAME=...",
        )
    return {names[0]: values[UNNAMED]}


def _check_writable(output: Path) -> None:
    """Before minutes of tuning, and without creating the folder for a job that may fail."""
    nearest = next(path for path in (output, *output.absolute().parents) if path.exists())
    with writing_to(output):
        tempfile.TemporaryFile(dir=nearest).close()


def _wait(client: Client, job: Job, request: JobRequest) -> Job:
    if job.finished:
        return job
    try:
        with show_progress(request.tuning) as show:
            return client.wait(job.id, show)
    except KeyboardInterrupt:
        return client.cancel(job.id)


def _summary(job: Job, output: Path) -> str:
    tuning = job.tuning
    return "\n".join(
        [
            f"Artifact  {output} (cache {job.cache})",
            f"Target    {job.target}, {job.threads} thread{'' if job.threads == 1 else 's'}",
            f"Kernels   {tuning.tuned} tuned, {tuning.reused} reused, {tuning.default} default "
            f"({tuning.trials} trials in {tuning.seconds:.0f} s)",
            *_verdict(job),
        ]
    )


def _verdict(job: Job) -> list[str]:
    verification = job.verification
    if on_host := verification.host_check:
        return [
            "Verified  no: the target has no device, so the artifact has not been run",
            f"Checked   a build for the worker's CPU against {on_host.reference}, "
            f"error {on_host.max_error:.1e}",
        ]
    place = f"on {verification.device} " if verification.device else ""
    return [
        f"Verified  {place}against {verification.reference}, error {verification.max_error:.1e}",
        f"Latency   {job.latency_ms:.3g} ms",
    ]
