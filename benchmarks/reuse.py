"""Shows what stored records save: for retrained weights, for shared layers, and with --force."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import tunery
from benchmarks.models import MODELS
from benchmarks.service import running_service
from benchmarks.timed_job import run_timed_job
from tunery import Client
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing


def retrained(path: Path) -> Path:
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            weights = onnx.numpy_helper.to_array(tensor)
            changed = weights * random.uniform(0.9, 1.1, weights.shape).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    onnx.save(model, copy := path.with_stem("retrained"))
    return copy


def main() -> None:
    print(f"{detect_hardware().cpu}, one thread. Seconds are from upload to finished job.")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        folder = Path(scratch)
        model, relative = MODELS["resnet18"](folder), MODELS["resnet50"](folder)
        steps = {
            "ResNet-18": (model.path, False),
            "Retrained": (retrained(model.path), False),
            "ResNet-18 with --force": (model.path, True),
            "ResNet-50": (relative.path, False),
        }
        (image,) = model.inputs.values()
        with running_service(folder / "home") as service, Client(service.url) as client:
            client.upload_model(relative.path)  # Once this is answered, the service has started.
            for label, (path, force) in steps.items():
                run_timed_job(client, [path], image.shape, folder / label, force)
        first, *others, _ = steps
        runs = {
            name: partial(tunery.load(folder / name).run, model.inputs) for name in (first, *others)
        }
        times = racing.race(runs, threads=1)
        for name in others:
            libraries = {(folder / each / "model.so").read_bytes() for each in (first, name)}
            library = "the same" if len(libraries) == 1 else "another"
            speed = times.speed_up(name, over=first)
            print(f"{name:<24}{speed:.3f}x the first's speed, {library} model.so")


if __name__ == "__main__":
    main()
