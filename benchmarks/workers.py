"""Runs one job with one worker, and then with several, each on a core of its own."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.models import MODELS
from benchmarks.models.writer import BenchmarkModel
from benchmarks.service import environment_for, running_service
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery_common.hardware import detect_hardware
from tunery_common.processes import module_command

_START_S = 60


@click.command(help=__doc__)
@click.argument("name", default="resnet50", type=click.Choice(list(MODELS)))
@click.option("--budget", default=90.0, help="Seconds of tuning.")
@click.option("--workers", default=2, type=click.IntRange(2))
def main(name: str, budget: float, workers: int) -> None:
    if len(cores := sorted(os.sched_getaffinity(0))[:workers]) < workers:
        raise click.ClickException(f"{workers} workers need {workers} cores.")
    click.echo(f"{detect_hardware().cpu}, {name}, one thread, a budget of {budget:g} s")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        model = MODELS[name](Path(scratch))
        one, several = [
            _trials(model, budget, used, Path(scratch, f"home{len(used)}"))
            for used in (cores[:1], cores)
        ]
    click.echo(f"{workers} workers made {several / one:.2f}x the trials of one")


def _trials(model: BenchmarkModel, budget_s: float, cores: Sequence[int], home: Path) -> int:
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(running_service(home, workers=0))
        client = stack.enter_context(Client(service.url))
        for core in cores:
            stack.enter_context(_worker_on(core, home))
        request = JobRequest(
            model=client.upload_model(model.path).id,
            shapes={name: list(array.shape) for name, array in model.inputs.items()},
            threads=1,
            tuning=TuningOptions(budget_s=budget_s),
        )
        done = finished_job(client, request, f"{len(cores)} worker(s)").tuning
    click.echo(f"{len(cores)} worker(s): {done.trials} trials in {done.seconds:.0f} s")
    return done.trials


@contextlib.contextmanager
def _worker_on(core: int, home: Path) -> Iterator[None]:
    command = ["taskset", "-c", str(core), *module_command("tunery_cli", "worker")]
    log = home / f"worker{core}.log"
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=environment_for(home), stderr=file) as worker,
    ):
        try:
            deadline = time.monotonic() + _START_S
            while "takes jobs for" not in log.read_text():
                if worker.poll() is not None or time.monotonic() > deadline:
                    raise click.ClickException(f"A worker did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield
        finally:
            worker.terminate()


if __name__ == "__main__":
    main()
