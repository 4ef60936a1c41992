"""Tunes and verifies ResNet-18 on an NVIDIA GPU, and races ONNX Runtime's CUDA provider."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import tunery
from benchmarks.models import MODELS
from benchmarks.models.writer import BenchmarkModel
from benchmarks.service import running_service
from tunery import Client, JobRequest, TuningOptions
from tunery.constants import CUDA, TuningDefaults
from tunery_common.gpus import detect_gpu
from tunery_compiler.measuring import racing

_PROVIDER = "CUDAExecutionProvider"


def cuda_provider(model: BenchmarkModel) -> racing.Run:
    """In float32 as Tunery is: by default it would round to TF32 for the tensor cores."""
    return racing.onnx_runtime(model.path, model.inputs, 1, _PROVIDER, use_tf32="0")


def compile_for_gpu(client: Client, request: JobRequest, out: Path) -> None:
    start = time.perf_counter()
    job = client.wait(client.submit(request).id)
    if job.error:
        raise job.error.as_exception()
    client.download(job.id, out)
    print(
        f"{out.name:<18}{time.perf_counter() - start:6.1f} s, {job.tuning.trials} trials, "
        f"verification {job.verification.status} with an error of {job.verification.max_error:.1e}"
    )


def compare(model: BenchmarkModel, peer: racing.Run, budget_s: float, folder: Path) -> None:
    artifacts = []
    with running_service(folder / "home") as service, Client(service.url) as client:
        shapes = {name: list(array.shape) for name, array in model.inputs.items()}
        request = JobRequest(model=client.upload_model(model.path).id, target=CUDA, shapes=shapes)
        efforts = {"default": TuningOptions(trials=0), "tuned": TuningOptions(budget_s=budget_s)}
        for precision in ("float32", "float16"):
            for label, tuning in efforts.items():
                artifacts.append(folder / f"{precision} {label}")
                changes = {"precision": precision, "tuning": tuning}
                compile_for_gpu(client, request.model_copy(update=changes), artifacts[-1])
    runs = {each.name: partial(tunery.load(each).run, model.inputs) for each in artifacts}
    times = racing.race({racing.ONNX_RUNTIME: peer, **runs}, threads=1)
    print("A call takes NumPy arrays and returns them, so it includes the copies.")
    for name in times.seconds:
        speed_up = times.speed_up(name, over=racing.ONNX_RUNTIME)
        print(f"{name:<18}{times.ms(name):8.3f} ms {speed_up:6.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=TuningDefaults.budget_s, help="in seconds")
    budget_s = parser.parse_args().budget
    if (gpu := detect_gpu()) is None:
        sys.exit("This machine has no NVIDIA GPU with a working driver.")
    print(f"{gpu.model} ({gpu.arch}), a budget of {budget_s:g} s for each precision.")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        model = MODELS["resnet18"](Path(scratch))
        compare(model, cuda_provider(model), budget_s, Path(scratch))


if __name__ == "__main__":
    main()
