"""Times an artifact beside ONNX Runtime and OpenVINO, in one process and by turns."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import tunery
from benchmarks.models.writer import BenchmarkModel
from tunery.arrays import Array

Run = Callable[[], dict[str, Array]]

TUNERY, ONNX_RUNTIME, OPENVINO = "Tunery", "ONNX Runtime", "OpenVINO"
_ROUNDS, _RUNS_PER_ROUND, _WARM_UP_RUNS = 15, 10, 3
_SETTLING_S = 0.1  # Lets the last contender's threads stop spinning.


def contenders(model: BenchmarkModel, artifact: Path, threads: int) -> dict[str, Run]:
    # Both report usage to their makers, unless told otherwise before they are imported.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
    import onnxruntime
    import openvino

    compiled = tunery.load(artifact)
    names = [output.name for output in compiled.outputs]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.path, options, providers=["CPUExecutionProvider"])

    core = openvino.Core()
    network = core.read_model(model.path)
    network.reshape({name: list(array.shape) for name, array in model.inputs.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # It picks bfloat16 where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()

    return {
        TUNERY: lambda: compiled.run(model.inputs),
        ONNX_RUNTIME: lambda: dict(zip(names, session.run(names, model.inputs), strict=True)),
        OPENVINO: lambda: dict(zip(names, request.infer(model.inputs).to_tuple(), strict=True)),
    }


def median_ms(runs: dict[str, Run]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            time.sleep(_SETTLING_S)
            for _ in range(_WARM_UP_RUNS):
                run()
            for _ in range(_RUNS_PER_ROUND):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}
