"""Sends models through a fresh service, and races what comes back."""

import tempfile
import time
from pathlib import Path

import click

from benchmarks import race
from benchmarks.models import MODELS, BenchmarkModel
from benchmarks.service import running_service
from tunery import Client, JobRequest, TuningOptions
from tunery.hardware import detect_hardware
from tunery.types import DEFAULT_BUDGET_S
from tunery_cli.progress import show_progress
from tunery_compiler.verification.comparison import compare


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--threads", default=1)
@click.option("--budget", default=DEFAULT_BUDGET_S, help="Seconds of tuning per model.")
def main(names: tuple[str, ...], threads: int, budget: float) -> None:
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, {threads} thread(s), float32, batch 1")
    for name in names or MODELS:
        click.echo(f"\n{name}")
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            folder = Path(scratch)
            model = MODELS[name](folder)
            with running_service(folder / "home") as service, Client(service.url) as client:
                _compile(client, model, threads, TuningOptions(budget_s=budget), folder / "out")
            _race(model, folder / "out", threads)


def _compile(
    client: Client, model: BenchmarkModel, threads: int, tuning: TuningOptions, output: Path
) -> None:
    request = JobRequest(
        model=client.upload_model(model.path).id,
        shapes={name: list(array.shape) for name, array in model.inputs.items()},
        threads=threads,
        tuning=tuning,
    )
    with show_progress(tuning) as show:
        job = client.wait(client.submit(request).id, show)
    if job.error:
        raise click.ClickException(job.error.message)
    client.download(job.id, output)
    done = job.tuning
    _row("Tuning", f"{done.trials} trials on {done.kernels} kernels in {done.seconds:.0f} s")

    start = time.perf_counter()
    again = client.wait(client.submit(request).id)
    took_ms = 1000 * (time.perf_counter() - start)
    _row("Same request", f"cache {again.cache}, {again.tuning.trials} trials, {took_ms:.0f} ms")


def _race(model: BenchmarkModel, artifact: Path, threads: int) -> None:
    runs = race.contenders(model, artifact, threads)
    result = compare(runs[race.TUNERY](), runs[race.ONNX_RUNTIME]())
    if result.mismatch:
        raise click.ClickException(f"The artifact is wrong: {result.mismatch}.")
    times = race.median_ms(runs)
    for name, milliseconds in times.items():
        _row(name, f"{milliseconds:.2f} ms")
    peer = min(times[race.ONNX_RUNTIME], times[race.OPENVINO])
    _row("Speed", f"{peer / times[race.TUNERY]:.2f}x the faster peer's")
    _row("Error", f"{result.max_error:.1e} of ONNX Runtime's largest output")


def _row(label: str, text: str) -> None:
    click.echo(f"  {label:<14}{text}")


if __name__ == "__main__":
    main()
