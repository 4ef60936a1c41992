"""ONNX Runtime and OpenVINO, set up to be raced."""

import os

from benchmarks.models.writer import BenchmarkModel
from tunery_compiler.measuring.racing import ONNX_RUNTIME, Run, onnx_runtime

OPENVINO = "OpenVINO"


def peers_of(model: BenchmarkModel, threads: int) -> dict[str, Run]:
    os.environ["CI"] = "true"  # Else OpenVINO reports usage to its makers.
    import openvino

    reference = onnx_runtime(model.path, model.inputs, threads)
    names = list(reference())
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
        ONNX_RUNTIME: reference,
        OPENVINO: lambda: dict(zip(names, request.infer(model.inputs).to_tuple(), strict=True)),
    }
