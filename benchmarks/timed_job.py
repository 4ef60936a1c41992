"""Runs one job to its end."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from tunery import Client, Job, JobRequest
from tunery_cli.progress import show_progress


def finished_job(client: Client, request: JobRequest, label: str) -> Job:
    with show_progress() as show:
        job = client.wait(client.submit(request).id, show.job(label))
    if job.error:
        raise click.ClickException(job.error.message)
    return job


def run_timed_job(
    client: Client, files: Sequence[Path], shape: Sequence[int], out: Path, force: bool = False
) -> None:
    """`shape` is that of the model's only input. The printed line has the name of `out`."""
    start, upload = time.perf_counter(), client.upload_model(*files)
    (image,) = upload.inputs
    request = JobRequest(model=upload.id, shapes={image.name: list(shape)}, threads=1, force=force)
    job = client.wait(client.submit(request).id)
    print(f"{out.name:<24}{time.perf_counter() - start:6.1f} s  {job.tuning}")
    client.download(job.id, out)
