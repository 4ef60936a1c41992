"""Races our artifact of MiniLM against that of the file that ONNX Runtime's optimiser makes of it.

The speed is that of the optimised file's artifact, as a multiple of the plain file's.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import tunery
from benchmarks.models import traffic, transformers
from benchmarks.models.traffic import Inputs
from benchmarks.peers import check_agreement
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME
from tunery_compiler.measuring.timing import Rounds, by_turns, timed

_PLAIN, _OPTIMISED = "Plain file", "Optimised file"
_FIXED_LENGTH = 128


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--budget", default=60.0, help="Seconds of tuning per file, or 0.")
@click.option("--seconds", default=15.0, help="How long each race lasts.")
def main(budget: float, seconds: float) -> None:
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, one thread, float32, {budget:g} s of tuning")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        folder, text = Path(scratch), transformers.texts(_FIXED_LENGTH)
        minilm = traffic.minilm(folder)
        files = {_PLAIN: minilm.path, _OPTIMISED: _optimised(minilm.path, folder)}
        untuned, shapes = TuningOptions(trials=0), {n: list(a.shape) for n, a in text.items()}
        tuning = TuningOptions(budget_s=budget) if budget else untuned
        fixed, opened = {}, {}
        for name, path in files.items():
            # A store of its own, so that neither file gains by the other's records.
            with running_service(folder / name / "home") as service, Client(service.url) as client:
                build = partial(_artifact, client, client.upload_model(path).id)
                fixed[name] = build(shapes, untuned, folder / name / "fixed")
                opened[name] = build(minilm.shapes, tuning, folder / name / "open")
        print_head("Sizes", "Calls", *files, ONNX_RUNTIME, "Speed", "Error")
        race = partial(_print_race, racing.onnx_runtime_runner(files[_OPTIMISED], 1), seconds)
        race("Fixed, untuned", fixed, f"{_FIXED_LENGTH} tokens", [text])
        for label, calls in minilm.rows.items():
            race("Open", opened, label, calls)


def _optimised(path: Path, folder: Path) -> Path:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.transformers.optimizer import optimize_model

    # Higher levels need PyTorch, and fuse no more of this model.
    model = optimize_model(str(path), "bert", num_heads=12, hidden_size=384, opt_level=0)
    if not model.get_fused_operator_statistics()["Attention"]:
        raise click.ClickException("ONNX Runtime's optimiser has fused no attention.")
    model.save_model_to_file(str(result := folder / "optimised.onnx"))
    return result


def _artifact(client: Client, model: str, shapes: Any, tuning: TuningOptions, out: Path) -> Path:
    request = JobRequest(model=model, shapes=shapes, threads=1, tuning=tuning)
    client.download(finished_job(client, request, f"{out.parent.name}, {out.name}").id, out)
    return out


def _print_race(
    reference: racing.Runner,
    seconds: float,
    sizes: str,
    artifacts: Mapping[str, Path],
    label: str,
    calls: Sequence[Inputs],
) -> None:
    def run_all(run: racing.Runner) -> None:
        for inputs in calls:
            run(inputs)

    runners: dict[str, racing.Runner] = {n: tunery.load(path).run for n, path in artifacts.items()}
    runners[ONNX_RUNTIME] = reference
    error = max(check_agreement(runners, inputs)[_OPTIMISED] for inputs in calls)
    timers = [partial(timed, run_all, run) for run in runners.values()]
    times = racing.Times(dict(zip(runners, by_turns(timers, Rounds(3, 60, seconds)), strict=True)))
    means = (f"{times.ms(name) / len(calls):.1f} ms" for name in runners)
    speed = times.speed_up(_OPTIMISED, over=_PLAIN)
    print_row(sizes, label, *means, f"**{speed:.2f}x**", f"{error:.0e}")


if __name__ == "__main__":
    main()
