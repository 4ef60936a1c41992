"""Compiles the models that `make pytorch-models` exports, and races each against ONNX Runtime."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import tunery
from benchmarks.models.writer import BenchmarkModel
from benchmarks.service import running_service
from tunery import Client, JobRequest, TuningOptions
from tunery.arrays import read_npz
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", type=Path, help="a folder with a folder for each model")
    parser.add_argument("--budget", type=float, default=30, help="seconds of tuning per model")
    options = parser.parse_args()
    print(f"{detect_hardware().cpu}, one thread")
    print("| Export | Tunery | ONNX Runtime | Speed-up | Error | Trials |")
    with (
        tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch,
        running_service(Path(scratch, "home")) as service,
        Client(service.url) as client,
    ):
        for export in sorted(options.exports.iterdir()):
            print(_row(client, export, options.budget, Path(scratch, "out")), flush=True)


def _row(client: Client, export: Path, budget_s: float, folder: Path) -> str:
    request = JobRequest(
        model=client.upload_model(*export.glob("model.onnx*")).id,
        samples=client.upload_samples(export / "inputs.npz").id,
        threads=1,
        tuning=TuningOptions(budget_s=budget_s),
    )
    job = client.wait(client.submit(request).id)
    if job.error:
        raise SystemExit(f"{export.name}: {job.error.message}")
    client.download(job.id, folder)
    model = BenchmarkModel(export / "model.onnx", read_npz(export / "inputs.npz"))
    ours, peer = (
        partial(tunery.load(folder).run, model.inputs),
        racing.onnx_runtime(model.path, model.inputs, 1),
    )
    times = racing.race({"ours": ours, "peer": peer}, threads=1, rounds=20)
    return (
        f"| {export.name} | {times.ms('ours'):.1f} ms | {times.ms('peer'):.1f} ms "
        f"| {times.speed_up('ours', over='peer'):.2f}x | {job.verification.max_error:.0e} "
        f"| {job.tuning.trials} |"
    )


if __name__ == "__main__":
    main()
