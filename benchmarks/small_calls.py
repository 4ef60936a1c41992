"""Races models of microseconds against ONNX Runtime, where the cost of a call decides."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np

import tunery
from benchmarks.models.writer import INPUT, Writer
from benchmarks.tables import print_head, print_row
from benchmarks.untuned import untuned_artifact
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY
from tunery_compiler.verification.reference import import_onnxruntime

_CALLS = 100  # In one timing, so that the clock's own cost is lost among them.


def _perceptron(net: Writer) -> str:
    return net.linear(net.node("Relu", net.linear(INPUT, 64, 64)), 64, 4)


def _chain(net: Writer) -> str:
    x = INPUT
    for _ in range(20):
        x = net.layer_norm(net.gelu(net.linear(x, 16, 16)), 16)
    return x


_GRAPHS: dict[str, tuple[Callable[[Writer], str], tuple[int, ...]]] = {
    "One Relu of 16 values": (lambda net: net.node("Relu", INPUT), (1, 16)),
    "A logistic regression": (lambda net: net.node("Sigmoid", net.linear(INPUT, 30, 1)), (1, 30)),
    "Two layers, 64 wide": (_perceptron, (1, 64)),
    "20 normalised layers, 16 wide": (_chain, (4, 16)),
}


@click.command(help=__doc__)
def main() -> None:
    hardware, onnxruntime = detect_hardware(), import_onnxruntime()
    click.echo(f"{hardware.cpu}, both with their default threads")
    print_head("Graph", TUNERY, ONNX_RUNTIME, "Speed-up")
    for name, (write, shape) in _GRAPHS.items():
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            net, folder = Writer(), Path(scratch)
            model = net.save(write(net), shape, folder / "m.onnx")
            sessions = {
                TUNERY: tunery.InferenceSession(untuned_artifact(model, hardware.cores, folder)),
                ONNX_RUNTIME: onnxruntime.InferenceSession(model.path),
            }
        calls = {label: partial(each.run, None, model.inputs) for label, each in sessions.items()}
        np.testing.assert_allclose(calls[TUNERY](), calls[ONNX_RUNTIME](), atol=1e-3)
        runs = {label: partial(_repeat, call) for label, call in calls.items()}
        times = racing.race(runs, hardware.cores, rounds=15)
        microseconds = (f"{1000 * times.ms(label) / _CALLS:.1f} µs" for label in runs)
        print_row(name, *microseconds, f"**{times.speed_up(TUNERY, over=ONNX_RUNTIME):.1f}x**")


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS):
        call()


if __name__ == "__main__":
    main()
