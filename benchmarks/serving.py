"""Races untuned artifacts as a server runs them: beside busy processes, and from threads."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

import tunery
from benchmarks.models import MODELS
from benchmarks.models.writer import BenchmarkModel
from benchmarks.peers import check_agreement
from benchmarks.tables import print_head, print_row
from benchmarks.untuned import untuned_artifact
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY, Runner, onnx_runtime_runner
from tunery_compiler.measuring.timing import Rounds, by_turns, median_ratio

_BUSY_PROCESSES = (0, 1, 2, 4)
_TURN_S = 0.5
_PAUSE_S = 0.1  # For the last turn's threads to stop spinning.


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--rounds", default=9)
def main(names: tuple[str, ...], rounds: int) -> None:
    hardware, turns = detect_hardware(), Rounds(rounds, rounds, 0)
    click.echo(f"{hardware.cpu}, {hardware.cores} cores")
    for name in names or ("resnet18", "mobilenet_v2"):
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            model = MODELS[name](Path(scratch))
            click.echo(f"\n{name}")
            _beside_busy_processes(_calls(model, hardware.cores, Path(scratch)), turns)
            _from_threads(_calls(model, 1, Path(scratch)), hardware.cores, turns)


def _calls(model: BenchmarkModel, threads: int, folder: Path) -> dict[str, Callable[[], object]]:
    runners: dict[str, Runner] = {
        TUNERY: tunery.load(untuned_artifact(model, threads, folder)).run,
        ONNX_RUNTIME: onnx_runtime_runner(model.path, threads),
    }
    check_agreement(runners, model.inputs)
    return {name: partial(run, model.inputs) for name, run in runners.items()}


def _beside_busy_processes(calls: dict[str, Callable[[], object]], turns: Rounds) -> None:
    print_head("Busy processes", *(f"{name}, ms" for name in calls), "Speed")
    for count in _BUSY_PROCESSES:
        with _busy(count):
            ours, theirs = by_turns([partial(_mean_s, call) for call in calls.values()], turns)
        times = (f"{1000 * statistics.median(each):.1f}" for each in (ours, theirs))
        print_row(str(count), *times, f"{median_ratio(theirs, ours):.2f}x")


def _from_threads(calls: dict[str, Callable[[], object]], callers: int, turns: Rounds) -> None:
    print_head("One model on one thread", f"Work of {callers} callers over that of one")
    for name, call in calls.items():
        one, many = by_turns([partial(_mean_s, call, count) for count in (1, callers)], turns)
        print_row(name, f"{median_ratio(one, many):.2f}x")


def _mean_s(call: Callable[[], object], callers: int = 1) -> float:
    """The mean, since a median would hide the calls that stall."""

    def calls_per_s(_: int) -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _TURN_S:
            call()
            count += 1
        return count / elapsed

    time.sleep(_PAUSE_S)
    with ThreadPoolExecutor(callers) as threads:
        return 1 / sum(threads.map(calls_per_s, range(callers)))


@contextlib.contextmanager
def _busy(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


if __name__ == "__main__":
    main()
