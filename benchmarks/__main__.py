"""Sends models through a fresh service, and races what comes back.

NAMES are models or groups of them. By default all run.
"""

import filecmp
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import click

import tunery
from benchmarks import peak, work
from benchmarks.earlier import earlier_artifact
from benchmarks.memory import watching_memory
from benchmarks.models import GROUPS, MODELS
from benchmarks.models.writer import BenchmarkModel
from benchmarks.peers import check_agreement, peers_of, speed_up
from benchmarks.service import running_service
from benchmarks.timed_job import finished_job
from tunery import Client, Job, JobRequest, TuningOptions
from tunery.documents.manifest import LIBRARY, REPORT
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing

TUNED, UNTUNED, CONTROL, FMA_LOOP = "Tunery", "With no trials", "Loaded again", "FMA loop"
EARLIER = "Earlier"
_KERNELS_SHOWN = 3


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *MODELS]))
@click.option("--threads", default=1)
@click.option(
    "--budget", type=float, help="Seconds of tuning per model. By default, as a job decides."
)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the artifacts in.")
@click.option("--against", metavar="COMMIT", help="Also race that commit's untuned artifacts.")
def main(
    names: tuple[str, ...],
    threads: int,
    budget: float | None,
    keep: Path | None,
    against: str | None,
) -> None:
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, {threads} thread(s), float32")
    for group in names or GROUPS:
        raced = [_measure(n, threads, budget, keep, against) for n in GROUPS.get(group, [group])]
        if group in GROUPS:
            mean = statistics.geometric_mean(speed_up(times, TUNED) for times in raced)
            click.echo(f"\nGeometric mean of {group}: {mean:.2f}x")
        if group in GROUPS and against:
            mean = statistics.geometric_mean(times.speed_up(TUNED, EARLIER) for times in raced)
            click.echo(f"Against {against}: {mean:.2f}x")


def _measure(
    name: str, threads: int, budget: float | None, keep: Path | None, against: str | None
) -> racing.Times:
    click.echo(f"\n{name}")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        folder = Path(scratch)
        model = MODELS[name](folder)
        with running_service(folder / "home") as service, Client(service.url) as client:
            request = JobRequest(
                model=client.upload_model(model.path).id,
                shapes={name: list(array.shape) for name, array in model.inputs.items()},
                threads=threads,
                tuning=TuningOptions(budget_s=budget),
            )
            # First, while the store is empty. It stays so: a job with no trials records nothing.
            untuned = request.model_copy(update={"tuning": TuningOptions(trials=0)})
            client.download(finished_job(client, untuned, "untuned").id, folder / UNTUNED)
            with watching_memory(service.process.pid) as memory:
                job = finished_job(client, request, "tuned")
            client.download(job.id, folder / TUNED)
            _report_job(client, request, job)
            size = model.path.stat().st_size
            _row("Memory", f"{memory.peak / 1e6:.0f} MB at most, for a file of {size / 1e6:.0f} MB")
            if keep:
                client.download(job.id, keep / name)
                _row("Report", str(keep / name / REPORT))
        earlier = earlier_artifact(against, model, threads, folder) if against else None
        return _race(model, folder, threads, earlier)


def _report_job(client: Client, request: JobRequest, job: Job) -> None:
    done = job.tuning
    _row("Tuning", f"{done.trials} trials on {done.kernels} kernels in {done.seconds:.0f} s")
    _row("", done.why_stopped)
    start = time.perf_counter()
    again = client.wait(client.submit(request).id)
    took_ms = 1000 * (time.perf_counter() - start)
    _row("Same request", f"cache {again.cache}, {again.tuning.trials} trials, {took_ms:.0f} ms")


def _race(model: BenchmarkModel, folder: Path, threads: int, earlier: Path | None) -> racing.Times:
    artifacts = {name: tunery.load(folder / name) for name in (TUNED, UNTUNED)}
    artifacts[CONTROL] = tunery.load(folder / TUNED)
    artifacts |= {EARLIER: tunery.load(earlier)} if earlier else {}
    shapes = {name: array.shape for name, array in model.inputs.items()}
    runners: dict[str, racing.Runner] = {name: each.run for name, each in artifacts.items()}
    runners |= peers_of(model.path, shapes, threads)
    error = check_agreement(runners, model.inputs)[TUNED]
    _row("Error", f"{error:.1e} of ONNX Runtime's largest output")
    runs = {name: partial(run, model.inputs) for name, run in runners.items()}

    loop, loop_operations = peak.fma_loop()
    times = racing.race(runs | {FMA_LOOP: loop}, threads)
    speed_ups = {name: speed_up(times, name) for name in runs}
    for name in runs:
        _row(name, f"{times.ms(name):.2f} ms, {speed_ups[name]:.2f}x the faster peer's speed")
    is_same = filecmp.cmp(folder / TUNED / LIBRARY, folder / UNTUNED / LIBRARY, shallow=False)
    remark = ", but it kept every default kernel" * is_same
    _row("Tuning's gain", f"{times.speed_up(TUNED, over=UNTUNED):.3f}x{remark}")
    for name in (TUNED, UNTUNED) if earlier else ():
        _row("Over earlier", f"{times.speed_up(name, over=EARLIER):.3f}x for {name!r}")
    _row("Noise", f"{times.speed_up(TUNED, over=CONTROL):.3f}x, for one artifact loaded twice")
    rate = work.operations(model) / times.ms(TUNED) / 1e6
    most = threads * loop_operations / times.ms(FMA_LOOP) / 1e6
    _row("Arithmetic", f"{rate:.0f} GFLOP/s, {rate / most:.0%} of the FMA peak of {most:.0f}")
    for line in work.slowest_kernels(artifacts[TUNED], model, folder / TUNED, _KERNELS_SHOWN):
        _row("Slow kernel", line)
    return times


def _row(label: str, text: str) -> None:
    click.echo(f"  {label:<16}{text}")


if __name__ == "__main__":
    main()
