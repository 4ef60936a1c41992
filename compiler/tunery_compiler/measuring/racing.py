"""Times several ways of running one model, in one process and by turns."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunery.arrays import Array
from tunery_compiler.measuring.timing import Rounds, by_turns, median_ratio, timed
from tunery_compiler.verification.reference import import_onnxruntime, look_for_data_beside
from tunery_compiler.verification.reference_model import rival_model

Run = Callable[[], dict[str, Array]]
Runner = Callable[[Mapping[str, Array]], dict[str, Array]]

TUNERY, UNTUNED, ONNX_RUNTIME = "Tunery", "Untuned", "ONNX Runtime"
_CPU_PROVIDER = "CPUExecutionProvider"
_FEWEST_ROUNDS, _LONGEST_OVERRUN_S = 3, 30
_NEEDS_NO_WARMING_S = 1.0
_IDLE_S, _LONGEST_SPINNING_S = 0.02, 2.0


def onnx_runtime(
    model: Path,
    inputs: Mapping[str, Array],
    threads: int,
    provider: str = _CPU_PROVIDER,
    **settings: str,
) -> Run:
    return partial(onnx_runtime_runner(model, threads, provider, inputs, **settings), inputs)


def onnx_runtime_runner(
    model: Path,
    threads: int,
    provider: str = _CPU_PROVIDER,
    optional_inputs: Collection[str] = (),
    **settings: str,
) -> Runner:
    """With its default options, as a user would have it."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if provider != _CPU_PROVIDER:
        onnxruntime.preload_dlls()  # From NVIDIA's Python packages.
    if altered := rival_model(Path(model), optional_inputs):
        look_for_data_beside(Path(model), options)
    session = onnxruntime.InferenceSession(altered or model, options, [(provider, settings)])
    if provider not in session.get_providers():  # It falls back to the CPU.
        raise RuntimeError(f"ONNX Runtime cannot start its {provider}.")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


@dataclass(frozen=True)
class Times:
    seconds: Mapping[str, list[float]]  # For each contender and round.

    def ms(self, name: str) -> float:
        return 1000 * statistics.median(self.seconds[name])

    def speed_up(self, name: str, over: str) -> float:
        return median_ratio(self.seconds[over], self.seconds[name])


def race(
    runs: Mapping[str, Callable[[], object]],
    threads: int,
    rounds: int = 60,
    turn_s: float = 0.03,
    limit_s: float = math.inf,
) -> Times:
    """A slow model may pass `limit_s` to make three rounds, but not by much."""
    timers = [partial(_turn, run, threads, turn_s) for run in runs.values()]
    seconds = by_turns(
        timers, Rounds(_FEWEST_ROUNDS, rounds, limit_s, limit_s=limit_s + _LONGEST_OVERRUN_S)
    )
    return Times(dict(zip(runs, seconds, strict=True)))


def _turn(run: Callable[[], object], threads: int, turn_s: float) -> float:
    """A call to warm up, and then the median of at least `turn_s` of calls."""
    if threads > 1:
        _wait_until_idle()
    if (warming_s := timed(run)) > _NEEDS_NO_WARMING_S:
        return warming_s
    (calls,) = by_turns([partial(timed, run)], Rounds(1, math.inf, turn_s))
    return statistics.median(calls)


def _wait_until_idle() -> None:
    """Wait until the last contender's threads stop spinning, which would slow the next one down."""
    for _ in range(round(_LONGEST_SPINNING_S / _IDLE_S)):
        before = time.process_time()
        time.sleep(_IDLE_S)
        if time.process_time() - before < _IDLE_S / 10:
            return
    raise RuntimeError("A contender keeps a core busy between its calls.")
