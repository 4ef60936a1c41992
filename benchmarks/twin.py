"""Shows that a ResNet-18 from MXNet takes its ONNX twin's records, and is as fast."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import tunery
from benchmarks.models import MODELS
from benchmarks.service import running_service
from benchmarks.timed_job import run_timed_job
from tunery import Client
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder with Gluon's resnet18_v1, exported")
    export = parser.parse_args().export
    print(f"{detect_hardware().cpu}, one thread. Seconds are from upload to finished job.")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        folder = Path(scratch)
        twin = MODELS["resnet18"](folder)
        (image,) = twin.inputs.values()
        files = {
            "ONNX": [twin.path],
            "MXNet": [*export.glob("*-symbol.json"), *export.glob("*.params")],
        }
        runs = {}
        with running_service(folder / "home") as service, Client(service.url) as client:
            for label, paths in files.items():
                run_timed_job(client, paths, image.shape, folder / label)
                model = tunery.load(folder / label)
                runs[label] = partial(model.run, {model.inputs[0].name: image})
        runs["copy"] = partial(tunery.load(folder / "ONNX").run, twin.inputs)
        times = racing.race(runs, threads=1)
        speed, noise = (times.speed_up(label, over="ONNX") for label in ("MXNet", "copy"))
        print(f"MXNet's has {speed:.3f}x the twin's speed, and a copy of the twin {noise:.3f}x.")


if __name__ == "__main__":
    main()
