"""ONNX Runtime and OpenVINO, set up to be raced."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import onnx

from tunery.arrays import Array
from tunery_compiler.measuring.racing import ONNX_RUNTIME, Runner, Times, onnx_runtime_runner
from tunery_compiler.verification.comparison import compare

OPENVINO = "OpenVINO"
PEERS = (ONNX_RUNTIME, OPENVINO)

Shapes = Mapping[str, Sequence[int | None]]


def peers_of(model: Path, shapes: Shapes, threads: int) -> dict[str, Runner]:
    return {
        ONNX_RUNTIME: onnx_runtime_runner(model, threads),
        OPENVINO: openvino_runner(model, shapes, threads),
    }


def openvino_runner(model: Path, shapes: Shapes, threads: int, in_float32: bool = True) -> Runner:
    """It is told the sizes that are fixed. Its own default is bfloat16, where the CPU has that."""
    os.environ["CI"] = "true"  # Else OpenVINO reports usage to its makers.
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: [size or -1 for size in shape] for name, shape in shapes.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    if model.suffix == ".onnx":
        names = [output.name for output in onnx.load(model, load_external_data=False).graph.output]
    else:
        names = [output.any_name for output in network.outputs]

    def run_openvino(inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(names, request.infer(inputs, share_inputs=True).to_tuple(), strict=True))

    return run_openvino


def check_agreement(runners: Mapping[str, Runner], inputs: Mapping[str, Array]) -> dict[str, float]:
    """Each one's error, as a share of ONNX Runtime's largest output."""
    outputs = {name: run(inputs) for name, run in runners.items()}
    results = {name: compare(each, outputs[ONNX_RUNTIME]) for name, each in outputs.items()}
    for name, result in results.items():
        if result.mismatch:
            raise click.ClickException(f"{name} disagrees with ONNX Runtime: {result.mismatch}.")
    return {name: result.max_error or 0.0 for name, result in results.items()}


def speed_up(times: Times, name: str) -> float:
    """Over the faster of the peers that raced."""
    raced = (peer for peer in PEERS if peer in times.seconds)
    return min((times.speed_up(name, over=peer) for peer in raced), default=math.nan)
