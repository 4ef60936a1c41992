"""Sends quantised files through a fresh service, and races the peers on the same files.

NAMES are models or groups of them. By default all run.
"""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import click

import tunery
from benchmarks import peak, work
from benchmarks.models.quantised import HEADLINE, OTHERS, QuantisedModel
from benchmarks.models.real_inputs import relative_errors
from benchmarks.peers import OPENVINO, PEERS, openvino_runner, speed_up
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery.arrays import write_npz
from tunery.constants import TuningDefaults
from tunery_common.hardware import detect_hardware
from tunery_common.targets import read_targets
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY, UNTUNED, Runner
from tunery_compiler.verification.reference import run_model

_MODELS = HEADLINE | OTHERS
_GROUPS = {"headline": list(HEADLINE), "others": list(OTHERS)}
_AVX2, _PEAK = "x86-64-v3", "peak"
_MOST_ERROR = 1.15  # Beside that of exact arithmetic.


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*_GROUPS, *_MODELS]))
@click.option("--threads", default=1)
@click.option("--budget", default=TuningDefaults.budget_s, help="Seconds of tuning, or 0.")
@click.option("--avx2", is_flag=True, help="Hold Tunery, untuned, and OpenVINO to AVX2.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the files in.")
def main(
    names: tuple[str, ...], threads: int, budget: float, avx2: bool, keep: Path | None
) -> None:
    if avx2:  # ONNX Runtime has no such setting, so it stays out.
        os.environ["ONEDNN_MAX_CPU_ISA"], budget = "AVX2", 0
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {threads} thread(s), {budget:g} s of tuning")
    errors = "Error", "Exact arithmetic's", "OpenVINO's"
    print_head("Model", TUNERY, *PEERS, "Speed-up", "Gain from tuning", "Share of peak", *errors)
    for group in names or _GROUPS:
        ratios = []
        for name in _GROUPS.get(group, [group]):
            with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
                (folder := (keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
                model = _MODELS[name](folder)
                runners = _artifacts(model, Path(scratch), folder, threads, budget, avx2)
                ratios.append(_race(name, model, runners, threads, avx2))
        if group in _GROUPS:
            print_row(f"Geometric mean of {group}", f"{statistics.geometric_mean(ratios):.2f}x")


def _artifacts(
    model: QuantisedModel, scratch: Path, folder: Path, threads: int, budget: float, avx2: bool
) -> dict[str, Runner]:
    """The untuned job comes first, while the store is empty."""
    jobs = {UNTUNED: TuningOptions(trials=0)}
    jobs[TUNERY] = TuningOptions(budget_s=budget) if budget else jobs[UNTUNED]
    write_npz(folder / "inputs.npz", model.inputs)
    with running_service(scratch / "home") as service, Client(service.url) as client:
        request = JobRequest(
            model=client.upload_model(model.path).id,
            shapes={name: list(array.shape) for name, array in model.inputs.items()},
            samples=client.upload_samples(folder / "inputs.npz").id,
            target=_AVX2 if avx2 else "host",
            threads=threads,
        )
        for label, tuning in jobs.items():
            job = finished_job(client, request.model_copy(update={"tuning": tuning}), label)
            client.download(job.id, folder / label)
    return {label: tunery.load(folder / label).run for label in jobs}


def _race(
    name: str, model: QuantisedModel, runners: dict[str, Runner], threads: int, avx2: bool
) -> float:
    shapes = {key: array.shape for key, array in model.inputs.items()}
    if not avx2:
        runners[ONNX_RUNTIME] = racing.onnx_runtime_runner(model.path, threads)
    if _succeeds(partial(openvino_runner, model.path, shapes, threads)):
        runners[OPENVINO] = openvino_runner(model.path, shapes, threads)
    errors = _errors(model, {key: runners[key] for key in (TUNERY, OPENVINO) if key in runners})
    if errors[TUNERY] > _MOST_ERROR * errors["exact"]:
        raise click.ClickException(f"{name} is too far from its float model: {errors}.")

    loop = peak.integer_loop(read_targets(None)[_AVX2].hardware if avx2 else detect_hardware())
    runs = {label: partial(run, model.inputs) for label, run in runners.items()}
    times = racing.race(runs | {_PEAK: loop.run}, threads, limit_s=30)
    ratio = speed_up(times, TUNERY)
    share = times.speed_up(TUNERY, over=_PEAK) * work.operations(model.original) / loop.operations
    print_row(
        name,
        *(f"{times.ms(key):.2f} ms" if key in runs else "-" for key in (TUNERY, *PEERS)),
        f"**{ratio:.2f}x**",
        f"{times.speed_up(TUNERY, over=UNTUNED):.3f}x",
        f"{share / threads:.0%} of {threads * loop.operations / times.ms(_PEAK) / 1e6:,.0f} GOP/s",
        *(f"{errors[key]:.4f}" if key in errors else "-" for key in (TUNERY, "exact", OPENVINO)),
    )
    return ratio


def _succeeds(load: partial[Runner]) -> bool:
    """In a process of its own: OpenVINO refuses some valid files, and crashes on others."""
    process = multiprocessing.get_context("spawn").Process(target=load)
    process.start()
    process.join()
    return process.exitcode == 0


def _errors(model: QuantisedModel, runners: Mapping[str, Runner]) -> dict[str, float]:
    original = racing.onnx_runtime_runner(model.original.path, threads=1)
    exact: dict[str, Runner] = {"exact": lambda inputs: next(run_model(model.path, inputs))}
    return relative_errors(exact | dict(runners), original, model.tests)


if __name__ == "__main__":
    main()
