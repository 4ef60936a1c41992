"""Compiles decoders with no flags, and races them on a prompt and on the steps after it.

Each of the FOLDERS has a model.onnx, as `make decoders` writes them.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import tunery
from benchmarks import peak
from benchmarks.models.real_inputs import prose
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery.arrays import Array
from tunery.documents import InputTensor
from tunery.documents.manifest import PARAMS
from tunery_common.hardware import detect_hardware
from tunery_common.tvm_runtime import load_weights
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY
from tunery_compiler.measuring.timing import Rounds, by_turns, timed

_PROMPT, _STEPS = 96, 32
_TOKENIZERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_OTHER_TOKENIZER = "openai-community/gpt2"
_PAST, _PRESENT = "past_key_values", "present"


class _Generation:
    """One runtime's calls. All are given the same text, whatever they would have chosen."""

    def __init__(self, run: racing.Runner, specs: Sequence[InputTensor], text: Array) -> None:
        self._run, self._specs, self._text = run, specs, text
        self.cache: dict[str, Array] = {}

    def prompt(self) -> Array:
        pasts = (spec for spec in self._specs if spec.name.startswith(_PAST))
        self.cache = {s.name: np.zeros(s.typical_shape, s.dtype)[:, :, :0] for s in pasts}
        return self._call(0, _PROMPT)

    def steps(self) -> list[Array]:
        return [self._call(place, place + 1) for place in range(_PROMPT, _PROMPT + _STEPS)]

    def seconds(self) -> tuple[float, float]:
        return timed(self.prompt), timed(self.steps) / _STEPS

    def _call(self, start: int, stop: int) -> Array:
        feed = self.cache | {
            "input_ids": self._text[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop)[None],
        }
        outputs = self._run({spec.name: feed[spec.name] for spec in self._specs})
        self.cache = {name: outputs[name.replace(_PAST, _PRESENT)] for name in self.cache}
        return outputs["logits"]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--budget", default=60.0, help="Seconds of tuning per model, or 0.")
@click.option("--seconds", default=20.0, help="How long each race lasts.")
def main(folders: tuple[Path, ...], budget: float, seconds: float) -> None:
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, one thread, {budget:g} s of tuning")
    tuning = TuningOptions(budget_s=budget) if budget else TuningOptions(trials=0)
    print_head(
        "Model", "Prompt", "Speed-up", "Step", "Speed-up", "Of the bandwidth", "Error", "Job"
    )
    for folder in folders:
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            start, out = time.perf_counter(), Path(scratch, "out")
            with running_service(Path(scratch, "home")) as service, Client(service.url) as client:
                upload = client.upload_model(*sorted(folder.glob("model.onnx*")))
                request = JobRequest(model=upload.id, threads=1, tuning=tuning)
                client.download(finished_job(client, request, folder.name).id, out)
            job_s = time.perf_counter() - start
            print_row(folder.name, *_race(folder, out, seconds), f"{job_s:.0f} s")


def _race(folder: Path, artifact: Path, seconds: float) -> list[str]:
    model, reading = tunery.load(artifact), peak.reading_loop()
    tokenizer = _TOKENIZERS.get(folder.name.partition("_")[0], _OTHER_TOKENIZER)
    text = next(prose(tokenizer, 1, _PROMPT + _STEPS, paragraphs=12))["input_ids"]
    runners = model.run, racing.onnx_runtime_runner(folder / "model.onnx", 1)
    ours, theirs = (_Generation(run, model.inputs, text) for run in runners)
    found, wanted = (np.hstack([each.prompt(), *each.steps()]) for each in (ours, theirs))
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)

    timers = [ours.seconds, theirs.seconds, lambda: (0.0, timed(reading.run))]
    readings = np.array(by_turns(timers, Rounds(5, 60, seconds)))
    prompts, steps = (
        racing.Times(dict(zip((TUNERY, ONNX_RUNTIME, "reading"), each.tolist(), strict=True)))
        for each in np.moveaxis(readings, -1, 0)
    )
    moved = _streamed_bytes(artifact) + sum(each.nbytes for each in ours.cache.values())
    bandwidth = reading.operations / steps.ms("reading") / 1e6
    share = moved / reading.operations * steps.speed_up(TUNERY, over="reading")
    cells = (
        (f"{times.ms(TUNERY):.1f} ms", f"**{times.speed_up(TUNERY, over=ONNX_RUNTIME):.2f}x**")
        for times in (prompts, steps)
    )
    return [*sum(cells, ()), f"{share:.0%} of {bandwidth:.0f} GB/s", f"{error:.0e}"]


def _streamed_bytes(artifact: Path) -> int:
    """Those of the kernels' weights. Of an embedding, a step reads one row."""
    tensors = load_weights(artifact / PARAMS).items()
    return sum(np.from_dlpack(each).nbytes for name, each in tensors if name.startswith("weights"))


if __name__ == "__main__":
    main()
