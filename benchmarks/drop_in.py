"""Runs RapidOCR and Silero VAD, unchanged, on ONNX Runtime and on `tunery.InferenceSession`.

It needs both packages: `make bench-drop-in` installs them. The artifacts are untuned.
"""

import importlib
import sys
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.signal import resample_poly

import tunery
from benchmarks import speech
from benchmarks.models.voice import RATE
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery.documents.manifest import BUNDLE
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY
from tunery_compiler.verification.reference import import_onnxruntime

Compile = Callable[..., str]  # From a package's file and its inputs' shapes to a bundle's path.

_OCR_FILES: dict[str, tuple[str, list[int | str | None]]] = {
    "det": ("ch_PP-OCRv4_det_infer.onnx", ["?", 3, "?", "?"]),
    "cls": ("ch_ppocr_mobile_v2.0_cls_infer.onnx", ["?", 3, 48, 192]),
    "rec": ("ch_PP-OCRv4_rec_infer.onnx", ["?", 3, 48, "?"]),
}
_TEXT = (
    "A client uploads a model over HTTP. Workers look up tuning records, or make them on the "
    "target's hardware, and build with the best ones. They verify the result, and store the "
    "library, the graph and the weights where deployment pipelines fetch them by URL. "
) * 3
_LINE_HEIGHT = 44
_PIPER_RATE = 22_050


@click.command(help=__doc__)
def main() -> None:
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.cores} cores")
    with (
        tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch,
        running_service(Path(scratch, "home")) as service,
        Client(service.url) as client,
    ):

        def bundle_of(package: str, name: str, **shapes: list[int | str | None]) -> str:
            path = Path(str(files(package) / name))
            request = JobRequest(
                model=client.upload_model(path).id, shapes=shapes, tuning=TuningOptions(trials=0)
            )
            client.download(finished_job(client, request, path.stem).id, Path(scratch, path.stem))
            return str(Path(scratch, path.stem, BUNDLE))

        import_onnxruntime()
        rows = [*_rapidocr(bundle_of, hardware.cores), _silero(bundle_of)]
    print_head("Program", "Threads", TUNERY, ONNX_RUNTIME, "Speed-up", "Results")
    for row in rows:
        print_row(*row)


def _rapidocr(bundle_of: Compile, cores: int) -> list[list[str]]:
    make, page = importlib.import_module("rapidocr_onnxruntime").RapidOCR, _page()
    engine = sys.modules["rapidocr_onnxruntime.utils.infer_engine"]
    paths = {
        f"{part}_model_path": bundle_of("rapidocr_onnxruntime", f"models/{name}", x=shape)
        for part, (name, shape) in _OCR_FILES.items()
    }
    rows = []
    for threads in sorted({1, cores}):
        with mock.patch.object(engine, "InferenceSession", tunery.InferenceSession):
            ours = make(intra_op_num_threads=threads, **paths)
        calls = {TUNERY: partial(ours, page)}
        calls[ONNX_RUNTIME] = partial(make(intra_op_num_threads=threads), page)
        found, expected = (call()[0] for call in calls.values())
        _require_equal(*([(box, text) for box, text, _ in each] for each in (found, expected)))
        gap = max(abs(one[2] - other[2]) for one, other in zip(found, expected, strict=True))
        results = f"The same {len(found)} boxes and texts, and scores within {gap:.0e}"
        rows.append(["RapidOCR, one page", *_race(calls, threads), results])
    return rows


def _page() -> Any:
    lines = textwrap.wrap(_TEXT, 60)
    image = Image.new("RGB", (960, _LINE_HEIGHT * (len(lines) + 2)), "white")
    for number, line in enumerate(lines, 1):
        place = (40, _LINE_HEIGHT * number)
        ImageDraw.Draw(image).text(place, line, "black", ImageFont.load_default(28))
    return np.asarray(image)


def _silero(bundle_of: Compile) -> list[str]:
    silero, torch = map(importlib.import_module, ("silero_vad", "torch"))
    bundle = bundle_of("silero_vad", "data/silero_vad.onnx", input=[1, 576], state=[2, 1, 128])
    with mock.patch("onnxruntime.InferenceSession", tunery.InferenceSession):
        ours = silero.utils_vad.OnnxWrapper(bundle, force_onnx_cpu=True)
    models = {TUNERY: ours, ONNX_RUNTIME: silero.load_silero_vad(onnx=True)}
    sound = torch.from_numpy(_sentences())
    calls = {
        name: partial(silero.get_speech_timestamps, sound, model) for name, model in models.items()
    }
    found, expected = (call() for call in calls.values())
    _require_equal(found, expected)
    one, other = (model.audio_forward(sound, RATE) for model in models.values())
    results = f"The same {len(found)} spans, and chances within {abs(one - other).max():.0e}"
    return [f"Silero VAD, {len(sound) / RATE:.0f} s of speech", *_race(calls, 1), results]


def _sentences() -> Any:
    """With a second of silence after each."""
    speaker = speech.piper()
    speak = racing.onnx_runtime_runner(speaker.path, threads=1)
    parts = []
    for length in range(20, 100, 10):
        (sound,) = speak(speaker.inputs_of(length)).values()
        parts += [resample_poly(sound.ravel(), RATE, _PIPER_RATE), np.zeros(RATE)]
    return np.concatenate(parts).astype(np.float32)


def _require_equal(found: list[Any], expected: list[Any]) -> None:
    if found != expected or not expected:
        raise click.ClickException(f"Tunery gives {found}, and ONNX Runtime {expected}.")


def _race(calls: dict[str, Any], threads: int) -> list[str]:
    times = racing.race(calls, threads, rounds=9)
    ratio = times.speed_up(TUNERY, over=ONNX_RUNTIME)
    return [str(threads), *(f"{times.ms(name):.0f} ms" for name in calls), f"**{ratio:.2f}x**"]


if __name__ == "__main__":
    main()
