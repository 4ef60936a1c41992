"""Compiles float32 models with `--precision auto`, and races each setting of the peers.

A setting counts at a limit if it keeps that limit. NAMES are models. By default all run.
"""

import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import onnx

import tunery
from benchmarks import peak, work
from benchmarks.models import convnets, quantised, transformers
from benchmarks.models.real_inputs import Inputs, photos, prose, relative_errors
from benchmarks.models.writer import BenchmarkModel
from benchmarks.peers import openvino_runner
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery.arrays import shapes_of, write_npz
from tunery.documents import Accuracy
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import Runner, onnx_runtime_runner

_INPUTS = 64  # To calibrate with, and as many others to test.
_SLACK = 1.1  # An error on new inputs may be so many times the limit: ours, and a peer's too.
_OPSET = 13
_NNCF_PYTHON = Path(__file__).parents[1] / ".tools/nncf/bin/python"
_FLOAT32, _PEAK = "ONNX Runtime, float32", "peak"


@dataclass(frozen=True)
class _Subject:
    recipe: Callable[[Path], BenchmarkModel]
    inputs: Callable[[Path], Iterator[Inputs]]
    is_transformer: bool


_MODELS = {
    "resnet50": _Subject(convnets.resnet50, partial(photos, batch=1), False),
    "minilm": _Subject(transformers.minilm, lambda _: prose(quantised.MINILM, 1, 128, 2), True),
    "vit_b16": _Subject(transformers.vit_b16, partial(photos, batch=1), True),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_MODELS)))
@click.option("--limit", "limits", multiple=True, default=[0.05, 0.01])
@click.option("--threads", default=1)
@click.option("--budget", default=240.0, help="Seconds for the search and for tuning.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the files in.")
def main(
    names: tuple[str, ...],
    limits: tuple[float, ...],
    threads: int,
    budget: float,
    keep: Path | None,
) -> None:
    click.echo(f"{detect_hardware().cpu}, {threads} thread(s), a budget of {budget:g} s")
    ratios = list[list[float]]()
    for name in names or _MODELS:
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            (folder := (keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
            contest = _Race(_MODELS[name], folder, threads)
            results = {limit: contest.compile(limit, budget, Path(scratch)) for limit in limits}
            ratios.append(contest.run(name, results))
    for limit, column in zip(limits, zip(*ratios, strict=True), strict=True):
        click.echo(f"Geometric mean at {limit:g}: {statistics.geometric_mean(column):.2f}x")


class _Race:
    def __init__(self, subject: _Subject, folder: Path, threads: int) -> None:
        self._subject, self._folder, self._threads = subject, folder, threads
        self._model, inputs = subject.recipe(folder), subject.inputs(folder)
        self._calibration, self._tests = (list(itertools.islice(inputs, _INPUTS)) for _ in range(2))
        everything = self._calibration + self._tests
        if len({next(iter(each.values())).tobytes() for each in everything}) < len(everything):
            raise click.ClickException("Some inputs are the same.")
        (folder / "calibration").mkdir(exist_ok=True)
        for number, each in enumerate(self._calibration):
            write_npz(folder / f"calibration/{number}.npz", each)

    def compile(self, limit: float, budget: float, scratch: Path) -> Accuracy:
        """In a fresh service, with no records."""
        with running_service(scratch / f"home{limit}") as service, Client(service.url) as client:
            request = JobRequest(
                model=client.upload_model(self._model.path).id,
                shapes={name: list(array.shape) for name, array in self._tests[0].items()},
                threads=self._threads,
                precision="auto",
                max_error=limit,
                calibration=client.upload_calibration(self._folder / "calibration").id,
                tuning=TuningOptions(budget_s=budget),
            )
            start, job = time.monotonic(), finished_job(client, request, f"{limit:g}")
            assert job.accuracy
            click.echo(
                f"At {limit:g}: {job.accuracy.seconds:.0f} s to search, {job.tuning.seconds:.0f} s "
                f"to tune, {time.monotonic() - start:.0f} s in all"
            )
            client.download(job.id, self._folder / str(limit))
        return job.accuracy

    def run(self, name: str, results: Mapping[float, Accuracy]) -> list[float]:
        peers = self._peers()
        ours = {str(limit): tunery.load(self._folder / str(limit)).run for limit in results}
        errors = relative_errors(peers | ours, peers[_FLOAT32], self._tests)
        runs = {label: partial(run, self._tests[0]) for label, run in (peers | ours).items()}
        loop = peak.integer_loop(detect_hardware())
        times = racing.race(runs | {_PEAK: loop.run}, self._threads, limit_s=45)

        print_head(name, "Time", "Error")
        for label in peers:
            print_row(label, f"{times.ms(label):.1f} ms", f"{errors[label]:.4f}")
        columns = "Tunery", "Reported error", "Error on new inputs", "Fastest peer within it"
        print_head("Limit", *columns, "Speed-up", "Share of integer peak", "Layers")
        ratios = []
        for limit, accuracy in results.items():
            own, within = str(limit), [n for n in peers if errors[n] <= _SLACK * limit]
            if errors[own] > _SLACK * limit:
                raise click.ClickException(f"{name} is off by {errors[own]:.4f} at {limit:g}.")
            rival = min(within, key=partial(times.speed_up, own))
            ratios.append(times.speed_up(own, over=rival))
            share = times.speed_up(own, over=_PEAK) * work.operations(self._model) / loop.operations
            (plan,) = (each for each in accuracy.plans if each.chosen)
            print_row(
                own,
                f"{times.ms(own):.1f} ms",
                *(f"{error:.4f}" for error in (accuracy.error, errors[own])),
                rival,
                f"**{ratios[-1]:.2f}x**",
                f"{share / self._threads:.0%}",
                ", ".join(f"{count} {precision}" for precision, count in plan.layers.items()),
            )
        return ratios

    def _peers(self) -> dict[str, Runner]:
        path, threads, folder = self._model.path, self._threads, self._folder
        openvino = partial(openvino_runner, shapes=shapes_of(self._tests[0]), threads=threads)
        found = {
            _FLOAT32: onnx_runtime_runner(path, threads),
            "OpenVINO, float32": openvino(path),
            "OpenVINO, its default": openvino(path, in_float32=False),
        }
        # Scales along an axis need this opset.
        source, network = folder / "upgraded.onnx", onnx.load(path)
        is_old = network.opset_import[0].version < _OPSET
        onnx.save(
            onnx.version_converter.convert_version(network, _OPSET) if is_old else network, source
        )
        # Quantising all of a transformer's operators would ruin it.
        products: dict[str, Any] = {"op_types_to_quantize": ["Conv", "Gemm", "MatMul"]}
        kind = ["transformer"] * self._subject.is_transformer
        for label, quantise in {
            "static": quantised.static(**(products if kind else {})),
            "dynamic": quantised.dynamic("QInt8" if kind else "QUInt8", per_channel=bool(kind)),
        }.items():
            quantise(source, file := folder / f"{label}.onnx", self._calibration)
            found[f"ONNX Runtime, {label} int8"] = onnx_runtime_runner(file, threads)
        script, file = Path(__file__).with_name("nncf_quantise.py"), folder / "nncf.xml"
        command = [_NNCF_PYTHON, script, path, folder / "calibration", file, *kind]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        found["NNCF's int8, with float32"] = openvino(file)
        found["NNCF's int8, with the default"] = openvino(file, in_float32=False)
        return found


if __name__ == "__main__":
    main()
