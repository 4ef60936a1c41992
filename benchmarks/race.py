"""Times an artifact beside ONNX Runtime and OpenVINO, in one process and by turns."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.models.writer import BenchmarkModel
from tunery.arrays import Array

Run = Callable[[], dict[str, Array]]

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
_CPU_PROVIDER = "CPUExecutionProvider"
_ROUNDS = 60
_TURN_S = 0.03  # A turn has at least one timed call, after one to warm up.
_IDLE_S, _LONGEST_SETTLING_S = 0.02, 2.0


def onnx_runtime(
    model: BenchmarkModel, threads: int, provider: str = _CPU_PROVIDER, **settings: str
) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if provider != _CPU_PROVIDER:
        onnxruntime.preload_dlls()  # From NVIDIA's Python packages.
    session = onnxruntime.InferenceSession(model.path, options, [(provider, settings)])
    if provider not in session.get_providers():  # It falls back to the CPU.
        raise RuntimeError(f"ONNX Runtime cannot start its {provider}.")
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, model.inputs), strict=True))


def peers(model: BenchmarkModel, threads: int) -> dict[str, Run]:
    os.environ["CI"] = "true"  # Else OpenVINO reports usage to its makers.
    import openvino

    reference = onnx_runtime(model, threads)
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


@dataclass(frozen=True)
class Times:
    seconds: Mapping[str, list[float]]  # For each contender and round.

    def ms(self, name: str) -> float:
        return 1000 * statistics.median(self.seconds[name])

    def speed_up(self, name: str, over: str) -> float:
        """Round by round, so that a slow spell of the machine counts alike for both."""
        rounds = zip(self.seconds[name], self.seconds[over], strict=True)
        return statistics.median(other / own for own, other in rounds)


def by_turns(
    runs: Mapping[str, Callable[[], object]], threads: int, rounds: int = _ROUNDS
) -> Times:
    turns: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name, run in list(runs.items())[:: -1 if number % 2 else 1]:
            if threads > 1:
                _settle()
            run()
            seconds: list[float] = []
            while sum(seconds) < _TURN_S:
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
            turns[name].append(statistics.median(seconds))
    return Times(turns)


def _settle() -> None:
    """Wait until the last contender's threads stop spinning, which would slow the next one down."""
    for _ in range(round(_LONGEST_SETTLING_S / _IDLE_S)):
        before = time.process_time()
        time.sleep(_IDLE_S)
        if time.process_time() - before < _IDLE_S / 10:
            return
    raise RuntimeError("A contender keeps a core busy between its calls.")
