"""Makes one artifact with open sizes of each text-to-speech model, and races it on sentences.

NAMES are models. By default all run.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np

import tunery
from benchmarks.models.traffic import Inputs
from benchmarks.models.writer import download
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery.arrays import Array
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY, Runner

PIPER, KOKORO = NAMES = ("piper", "kokoro")

# "This is a test of the speech system, and it reads each sentence well."
_PHONEMES = "ðɪs ɪz ə tˈɛst ʌv ðə spˈiːtʃ sˈɪstəm, ænd ɪt ɹˈiːdz ˈiːtʃ sˈɛntəns wˈɛl. "  # noqa: RUF001
_KOKORO_IDS = {chr(ord("a") + n): 43 + n for n in range(26)} | dict(
    zip(",. æðəɛɪɹʃʌˈː", (3, 4, 16, 72, 81, 83, 86, 102, 123, 131, 138, 156, 158), strict=True)
)
_STYLE = 256  # The numbers in a voice's row. It has one for each length of sentence.
_PIPER_NOISE = np.array([0.667, 1, 0.8], np.float32)
# Shares of a waveform, in root mean squares. Rounding alone moves Kokoro's by up to a tenth.
_SAME, _ALIKE = 1e-3, 0.25


@dataclass(frozen=True)
class _Speaker:
    name: str
    path: Path
    inputs_of: Callable[[int], Inputs]  # For so many phonemes, with no noise.
    lengths: tuple[int, ...]  # The second is the typical one.
    most_error: float


def _sentence(length: int) -> str:
    return "".join(itertools.islice(itertools.cycle(_PHONEMES), length))


def piper() -> _Speaker:
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (download("rhasspy/piper-voices", file + end) for end in ("", ".json"))
    table = json.loads(settings.read_bytes())["phoneme_id_map"]

    def inputs_of(length: int) -> Inputs:
        ids = [table[each][0] for each in "_".join(f"^{_sentence(length)}$")]
        return {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.array([0, 1, 0], np.float32),
        }

    return _Speaker(PIPER, path, inputs_of, (8, 72, 24, 216, 504), _SAME)


def _kokoro(voice: Path | None) -> _Speaker:
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    voice = voice or download(repository, "voices/af_heart.bin")
    styles = np.fromfile(voice, np.float32).reshape(-1, 1, _STYLE)

    def inputs_of(length: int) -> Inputs:
        ids = [0, *map(_KOKORO_IDS.__getitem__, _sentence(length)), 0]
        speed = np.ones(1, np.float32)
        return {"input_ids": np.array([ids]), "style": styles[length], "speed": speed}

    path = download(repository, "onnx/model.onnx")
    return _Speaker(KOKORO, path, inputs_of, (8, 36, 144), _ALIKE)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--budget", default=60.0, help="Seconds of tuning per model, or 0.")
@click.option("--seconds", default=8.0, help="How long each race lasts.")
@click.option(
    "--voice",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="One of Kokoro's voice files. By default af_heart.bin is downloaded.",
)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the artifacts in.")
@click.option("--again", is_flag=True, help="Take the artifacts in --keep, and run no job.")
def main(
    names: tuple[str, ...],
    budget: float,
    seconds: float,
    voice: Path | None,
    keep: Path | None,
    again: bool,
) -> None:
    if again and not keep:
        raise click.UsageError("--again needs --keep.")
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, one thread, float32, {budget:g} s of tuning")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        for name in names or NAMES:
            speaker = piper() if name == PIPER else _kokoro(voice)
            artifact = (keep or Path(scratch)) / name
            if not again:
                _build(speaker, budget, Path(scratch), artifact)
            runners: dict[str, Runner] = {TUNERY: tunery.load(artifact).run}
            runners[ONNX_RUNTIME] = racing.onnx_runtime_runner(speaker.path, threads=1)
            _print_races(speaker, runners, seconds)
            if name == PIPER:
                _check_noise(runners[TUNERY], speaker.inputs_of(speaker.lengths[0]))


def _build(speaker: _Speaker, budget_s: float, scratch: Path, artifact: Path) -> None:
    np.savez(
        samples := scratch / "samples.npz",
        allow_pickle=False,
        **speaker.inputs_of(speaker.lengths[1]),
    )
    with running_service(scratch / "home") as service, Client(service.url) as client:
        request = JobRequest(
            model=client.upload_model(speaker.path).id,
            samples=client.upload_samples(samples).id,
            open=True,
            threads=1,
            tuning=TuningOptions(budget_s=budget_s) if budget_s else TuningOptions(trials=0),
        )
        start = time.perf_counter()
        job = finished_job(client, request, speaker.name)
        click.echo(
            f"\n{speaker.name}: compiled and verified in {time.perf_counter() - start:.0f} s"
        )
        client.download(job.id, artifact)
    for note in job.verification.notes if job.verification else ():
        click.echo(note)


def _print_races(speaker: _Speaker, runners: dict[str, Runner], seconds: float) -> None:
    print_head("Model", "Phonemes", "Samples", *runners, "Speed-up", "Error")
    for length in sorted(speaker.lengths):
        inputs = speaker.inputs_of(length)
        ours, expected = (_waveform(run, inputs) for run in runners.values())
        if not (error := _distance(ours, expected)) <= speaker.most_error:
            raise click.ClickException(f"The waveform of {length} phonemes is off by {error:.2g}.")
        runs = {name: partial(run, inputs) for name, run in runners.items()}
        times = racing.race(runs, threads=1, limit_s=seconds)
        print_row(
            speaker.name,
            str(length),
            f"{expected.size:,}",
            *(f"{times.ms(name):,.0f} ms" for name in runs),
            f"**{times.speed_up(TUNERY, over=ONNX_RUNTIME):.2f}x**",
            f"{error:.0e}",
        )


def _check_noise(run: Runner, inputs: Inputs) -> None:
    quiet, noisy = (
        _distance(_waveform(run, each), _waveform(run, each))
        for each in (inputs, {**inputs, "scales": _PIPER_NOISE})
    )
    if quiet != 0 or not noisy > _SAME:
        raise click.ClickException(f"Two calls differ by {quiet:.2g}, and {noisy:.2g} with noise.")
    click.echo("\nTwo calls give the same waveform with the noise off, and differ with it on.")


def _waveform(run: Runner, inputs: Inputs) -> Array:
    (waveform,) = run(inputs).values()
    return waveform


def _distance(waveform: Array, expected: Array) -> float:
    if waveform.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(waveform - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    main()
