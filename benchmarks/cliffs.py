"""Races untuned builds of less common operators against ONNX Runtime.

NAMES are kinds of graph. By default all run.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
from onnx import TensorProto

import tunery
from benchmarks.models.writer import INPUT, BenchmarkModel, Writer
from benchmarks.peers import check_agreement
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, JobRequest, TuningOptions
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.racing import ONNX_RUNTIME, TUNERY


def _weights(net: Writer, *shape: int) -> str:
    return net.parameter(None, "weight", *shape)


def _after_filter(net: Writer) -> str:
    scores = net.node("Gather", INPUT, net.constant(0), axis=1)
    kept = net.node("Compress", INPUT, net.node("Greater", scores, net.constant(-0.5)), axis=0)
    return net.linear(net.node("Relu", net.linear(kept, 128, 320)), 320, 128)


def _after_predicted_length(net: Writer) -> str:
    chances = net.node("Sigmoid", net.node("Gather", INPUT, net.constant(0), axis=1))
    total = net.node("ReduceSum", chances, net.constant([1]), keepdims=0)
    length = net.node("Cast", total, to=TensorProto.INT64)
    x = net.node("Slice", INPUT, net.constant([0]), length, net.constant([2]))
    x = net.conv(x, 192, 128, (5,))
    return net.node("ConvTranspose", x, _weights(net, 128, 32, 16), pads=[4, 4], strides=[8])


def _conv3d(net: Writer) -> str:
    return net.conv(net.node("Relu", net.conv(INPUT, 16, 32, (3, 3, 3))), 32, 8, (1, 1, 1))


def _dilated(net: Writer) -> str:
    return net.node("Conv", INPUT, _weights(net, 64, 64, 3, 3), dilations=[4, 4], pads=[4] * 4)


def _transposed(net: Writer) -> str:
    weights = _weights(net, 32, 32, 4, 4)
    return net.node("ConvTranspose", INPUT, weights, auto_pad="SAME_UPPER", strides=[2, 2])


def _einsum(net: Writer) -> str:
    keys = net.node("Relu", INPUT)
    scores = net.node("Einsum", INPUT, keys, equation="hid,hjd->hij")
    return net.node("Einsum", scores, keys, equation="hij,hjd->hid")


def _stft(net: Writer) -> str:
    window = net.constant(np.hanning(512).astype(np.float32))
    return net.node("STFT", INPUT, net.constant(160), window)


def _dynamic_int8(net: Writer) -> str:
    def layer(x: str) -> str:
        data, scale, zero = net.results(3, "DynamicQuantizeLinear", x)
        weights = np.random.default_rng(0).integers(-127, 128, (256, 256), np.int8)
        sums = net.node("MatMulInteger", data, net.constant(weights), zero)
        factor = net.node("Mul", scale, net.constant(0.001))
        return net.node("Mul", net.node("Cast", sums, to=TensorProto.FLOAT), factor)

    return layer(net.node("Relu", layer(INPUT)))


_KINDS: dict[str, tuple[Callable[[Writer], str], tuple[int, ...]]] = {
    "after_filter": (_after_filter, (200, 128)),
    "after_predicted_length": (_after_predicted_length, (1, 192, 256)),
    "conv3d": (_conv3d, (1, 16, 8, 28, 28)),
    "dilated": (_dilated, (1, 64, 33, 33)),
    "transposed": (_transposed, (1, 32, 16, 16)),
    "einsum": (_einsum, (4, 96, 64)),
    "stft": (_stft, (1, 16_000, 1)),
    "dynamic_int8": (_dynamic_int8, (1, 128, 256)),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_KINDS)))
def main(names: tuple[str, ...]) -> None:
    click.echo(f"{detect_hardware().cpu}, one thread, no trials")
    print_head("Graph", TUNERY, ONNX_RUNTIME, "Speed-up")
    with (
        tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch,
        running_service(Path(scratch, "home")) as service,
        Client(service.url) as client,
    ):
        for name in names or _KINDS:
            (write, shape), net = _KINDS[name], Writer()
            _race(client, net.save(write(net), shape, Path(scratch, f"{name}.onnx")))


def _race(client: Client, model: BenchmarkModel) -> None:
    name, artifact = model.path.stem, model.path.with_suffix("")
    upload = client.upload_model(model.path)
    request = JobRequest(model=upload.id, threads=1, tuning=TuningOptions(trials=0))
    client.download(finished_job(client, request, name).id, artifact)
    runners: dict[str, racing.Runner] = {
        TUNERY: tunery.load(artifact).run,
        ONNX_RUNTIME: racing.onnx_runtime_runner(model.path, threads=1),
    }
    check_agreement(runners, model.inputs)
    runs = {label: partial(run, model.inputs) for label, run in runners.items()}
    times = racing.race(runs, threads=1, rounds=30)
    ratio = times.speed_up(TUNERY, over=ONNX_RUNTIME)
    print_row(name, *(f"{times.ms(label):.2f} ms" for label in runs), f"**{ratio:.2f}x**")


if __name__ == "__main__":
    main()
