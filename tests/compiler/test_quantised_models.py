"""Quantised models: the file's own results, from kernels that keep them in bytes."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from onnxruntime import quantization

import tunery
from tests.commands import tunery_command
from tests.compiling import (
    HOST,
    Notebook,
    build,
    calls_of,
    open_source,
    operators,
    unverified,
    unverified_source,
)
from tests.devices import preset
from tests.graphs import Graph
from tests.kernels import at_level
from tests.quantised_graphs import QuantisedGraph, assert_equal, random_quantised, run_exactly
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes
from tunery_compiler.graph.passes import optimise
from tunery_compiler.target import Target

LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


def kernels_of(graph, outputs, path, target=HOST):
    model = load_graph(open_source(graph.save(path, *outputs), graph.values))
    optimise(model.graph, target)
    return [kernel for node in model.graph if (kernel := nodes.kernel_of(node))]


def check_exactly(graph, outputs, folder, target=HOST):
    path = graph.save(folder / "m.onnx", *outputs)
    artifact = unverified_source(open_source(path, graph.values), folder / "out", target=target)
    model = tunery.load(artifact)
    assert_equal(model.run(graph.values), run_exactly(path, graph.values))
    return model


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_gives_the_files_results_to_the_last_bit(seed, tmp_path):
    graph, outputs = random_quantised(seed, is_open=seed % 3 == 0)
    hardware = (seed % 4 < 3 and at_level(LEVELS[seed % 4])) or HOST.hardware

    model = check_exactly(graph, outputs, tmp_path, Target(hardware, threads=1 + seed % 2))

    if seed % 3 == 0:
        other = {"x": np.resize(graph.values["x"], (3, graph.values["x"].shape[1], 17, 4))}
        assert_equal(model.run(other), run_exactly(tmp_path / "m.onnx", other))


@pytest.mark.parametrize("seed", range(30))
def test_products_are_integer_kernels_that_no_calibration_or_sign_changes(seed, tmp_path):
    def workloads(**settings):
        found = kernels_of(
            *random_quantised(seed, is_open=seed % 2, **settings), tmp_path / "m.onnx"
        )
        return [kernel.workload for kernel in found]

    first = workloads(dtype="uint8")

    assert all(work.is_integer_product for work in first if work.is_product)
    assert workloads(dtype="uint8", calibration=1) == workloads(dtype="int8") == first


def float_network(path):
    g = Graph()

    def conv(x, channels, filters, size, groups=1):
        weights = g.weights(filters, channels // groups, size, size)
        return g.Conv(x, weights, g.weights(filters), pads=[size // 2] * 4, group=groups)

    x = g.Relu(conv(g.input("x", [1, 3, 24, 24]), 3, 32, 3))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Clip(conv(g.Relu(conv(x, 32, 96, 1)), 96, 96, 3, groups=96), 0.0, 6.0)
    x = g.Relu(g.Add(conv(y, 96, 32, 1), x))
    x = g.Concat(x, g.Relu(conv(x, 32, 96, 3)), axis=1)
    logits = g.Gemm(
        g.Flatten(g.GlobalAveragePool(x)), g.weights(200, 128), g.weights(200), transB=1
    )
    return g.save(path, logits), g.values


def calibrated(source, path, seed, form="QDQ", activations="QUInt8", weights="QInt8", **settings):
    images = np.random.default_rng(seed).standard_normal((3, 1, 3, 24, 24), np.float32)
    inputs = ({"x": image * (1 + seed)} for image in images)
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=partial(next, inputs, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        **settings,
    )
    return path


@pytest.mark.parametrize(
    "settings",
    [
        {"per_channel": True},
        {"activations": "QInt8", "extra_options": {"ActivationSymmetric": True}},
        {"weights": "QUInt8", "extra_options": {"AddQDQPairToWeight": True}},
        {"form": "QOperator", "per_channel": True},
        {"form": "QOperator", "activations": "QInt8", "reduce_range": True},
    ],
    ids=str,
)
def test_what_the_quantiser_writes_is_one_kernel_for_each_layer(settings, tmp_path):
    source, inputs = float_network(tmp_path / "float.onnx")
    path, notebook = calibrated(source, tmp_path / "m.onnx", 0, **settings), Notebook()

    artifact = build(path, inputs, tmp_path / "out", notebook)

    assert operators(calls_of(artifact)) == [
        *(None, "conv", "max_pool", "dense", "conv", "dense", "conv"),
        *("concatenate", "average_pool", "dense"),
    ]
    assert notebook.verdict.status == "passed"
    assert (artifact / "model.params").stat().st_size < 0.35 * source.stat().st_size


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_dynamic_quantisation_has_integer_kernels_too(weights, tmp_path):
    (source, inputs), path = float_network(tmp_path / "float.onnx"), tmp_path / "m.onnx"
    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType[weights])

    artifact = build(path, inputs, tmp_path / "out", notebook := Notebook())

    kernels = [name for name in operators(calls_of(artifact)) if name]
    assert kernels.count("quantise") == kernels.count("conv") + kernels.count("dense") == 6
    assert notebook.verdict.status == "passed"
    assert (artifact / "model.params").stat().st_size < 0.35 * source.stat().st_size


def test_a_model_that_was_calibrated_again_needs_no_trials(tmp_path):
    source, _ = float_network(tmp_path / "float.onnx")

    def job(seed):
        path, options = calibrated(source, tmp_path / f"{seed}.onnx", seed), ["--trials=12"]
        done = tunery_command(tmp_path, "compile", path, "-o", tmp_path / "out", "--json", *options)
        assert done.returncode == 0, done.stderr
        return tunery.Job.model_validate_json(done.stdout)

    assert job(0).tuning.trials == 12
    again = job(1)

    assert (again.cache, again.tuning.trials, again.verification.status) == ("miss", 0, "passed")


@pytest.mark.skipif(not at_level("x86-64-v3"), reason="It needs AVX2.")
def test_records_of_small_weights_never_lead_larger_ones_to_a_kernel_that_saturates(tmp_path):
    target, notebook = Target(at_level("x86-64-v3"), 1), Notebook()

    def built(weight, trials, rows=256):
        """The other rows are small."""
        g = Graph()
        x = g.input("x", [16, 256], "uint8", values=np.full((16, 256), 255))
        weights = np.tile(np.int8([weight, -weight]), (256, 16))
        weights[rows:] = 64
        path = g.save(tmp_path / "m.onnx", g.MatMulInteger(x, weights))
        artifact = build(path, g.values, tmp_path / "out", notebook, 1, trials, target)
        (sums,) = tunery.load(artifact).run(g.values).values()
        assert (sums == 255 * weights.sum(0, np.int32)).all()
        return notebook.summary

    assert built(64, trials=3).tuned == 1
    assert [built(weight, trials=0).reused for weight in (63, 65, 127)] == [1, 0, 0]
    assert built(127, trials=3, rows=8).tuned == 1
    assert [built(127, trials=0, rows=rows).reused for rows in (40, 44)] == [1, 0]


@pytest.mark.parametrize("seed", range(4))
def test_qlinear_operators_round_as_onnxruntime_does_with_any_scales(seed, tmp_path):
    g = QuantisedGraph(seed, dtype="uint8")
    x = g.input("x", (1, 16, 20, 20), "uint8", values=g.random.integers(0, 256, (1, 16, 20, 20)))
    scales = np.float32(g.random.uniform(0.002, 0.004, 40))
    filters = g.random.integers(-128, 128, (40, 16, 3, 3), np.int8)
    bias = g.random.integers(-9000, 9000, 40, np.int32)
    given, wanted = (0.0213, np.uint8(121)), (0.0371, np.uint8(133))
    y = g.QLinearConv(x, *given, filters, scales, np.int8(0), *wanted, bias, pads=[1] * 4)
    weights = g.random.integers(-128, 128, (20, 40), np.int8)
    z = g.QLinearMatMul(y, *wanted, weights, scales, np.zeros(40, np.int8), *given)

    check_exactly(g, [y, z], tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
def test_dynamic_quantisation_finds_any_range_at_any_size(threads, tmp_path):
    g = Graph()
    outputs = g.DynamicQuantizeLinear(g.input("x", [40], declared=["size"]), outputs=3)
    model = check_exactly(g, outputs, tmp_path, Target(HOST.hardware, threads))
    for size in (1, 63, 130, 70_001):
        noise = g.random.standard_normal(size, np.float32)
        for x in (noise, abs(noise), -abs(noise), 0 * noise, np.sort(noise), np.rint(40 * noise)):
            assert_equal(model.run({"x": x}), run_exactly(tmp_path / "m.onnx", {"x": x}))
        for nan in (np.nan, -np.nan):
            assert np.isnan(model.run({"x": np.append(noise, np.float32(nan))})[outputs[1]])


def test_sums_that_outgrow_int32_are_those_of_the_floats(tmp_path):
    g, depth = Graph(), 40_000
    sides = {"a": ([3, 64], [3, "depth"]), "b": ([64, 18], ["depth", 18])}
    a, b = (
        g.DequantizeLinear(g.input(name, shape, "uint8", declared, np.ones(shape)), 2.0**-8)
        for name, (shape, declared) in sides.items()
    )
    x = g.DequantizeLinear(g.input("x", [2, depth], "uint8", values=np.full((2, depth), 255)), 1.0)
    weights = g.DequantizeLinear(np.full((depth, 2), 255, np.uint8), 1.0)
    path = g.save(tmp_path / "m.onnx", g.MatMul(a, b), g.MatMul(x, weights))
    model = tunery.load(unverified_source(open_source(path, g.values), tmp_path / "out"))

    for size in (33_025, 33_026):
        full = {"a": np.full((3, size), 255, np.uint8), "b": np.full((size, 18), 255, np.uint8)}
        at_run_time, by_weights = model.run(g.values | full).values()
        assert at_run_time == pytest.approx(size * (255 / 256) ** 2, rel=1e-6)
        assert by_weights == pytest.approx(depth * 255**2, rel=1e-3)


def test_a_bias_that_leaves_the_sums_no_room_is_added_as_a_float(tmp_path):
    g = Graph()
    x = g.DequantizeLinear(g.input("x", [4, 32], "uint8", values=np.full((4, 32), 255)), 0.5)
    weights = g.DequantizeLinear(np.full((32, 2), 127, np.int8), 2.0**-20)
    bias = g.DequantizeLinear(np.int32([2**31 - 128, 5]), 2.0**-21)
    check_exactly(g, [g.Gemm(x, weights, bias)], tmp_path)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_embedding_is_stored_in_bytes(axis, tmp_path):
    g, shape = Graph(), (3000, 64)
    scales = np.float32(g.random.uniform(0.01, 0.02, () if axis is None else shape[axis]))
    table = g.DequantizeLinear(g.random.integers(-128, 128, shape, np.int8), scales, axis=axis or 0)
    ids = g.input("ids", [2, 5], "int64", values=g.random.integers(-3000, 3000, (2, 5)))

    check_exactly(g, [g.Gather(table, ids)], tmp_path)

    assert (tmp_path / "out/model.params").stat().st_size < 1.1 * 3000 * 64


def test_a_depthwise_convolution_takes_a_scale_and_a_zero_point_for_each_channel(tmp_path):
    g = QuantisedGraph(dtype="int8")
    settings = np.float32(2.0 ** g.random.integers(-6, -3, 20)), g.random.integers(-9, 9, 20, "i1")
    x = g.floats(g.quantise(g.input("x", (1, 8, 9, 9)), None))
    x = g.Conv(x, g.DequantizeLinear(*g.integers((20, 8, 1, 1), 8, axis=0), axis=0))
    x = g.DequantizeLinear(g.QuantizeLinear(x, *settings), *settings)
    filters = g.DequantizeLinear(*g.integers((20, 1, 3, 3), 9, axis=0), axis=0)
    y = g.Conv(x, filters, group=20, pads=[1] * 4)

    check_exactly(g, [y], tmp_path)

    products = [
        k.workload for k in kernels_of(g, [y], tmp_path / "m.onnx") if k.workload.is_product
    ]
    assert [work.dtypes.outputs for work in products] == ["uint8", "float32"]
    assert all(work.is_integer_product for work in products)


def test_a_branch_reads_what_was_quantised_outside_it(tmp_path):
    g = QuantisedGraph(dtype="int8")
    x = g.conv(g.quantise(g.input("x", (1, 16, 6, 6)), (1, 16, 6, 6)), filters=16)
    branches = {
        "then_branch": g.body(lambda: [g.floats(g.residual(x))]),
        "else_branch": g.body(lambda: [g.floats(g.average_pool(x))]),
    }
    y = g.If(g.input("flag", [], "bool", values=True), **branches)
    model = check_exactly(g, [y], tmp_path)
    other = g.values | {"flag": np.array(False)}
    assert_equal(model.run(other), run_exactly(tmp_path / "m.onnx", other))


def test_a_gpu_computes_a_quantised_model_in_floats(tmp_path):
    graph, outputs = random_quantised(1)
    kernels = kernels_of(graph, outputs, tmp_path / "m.onnx", preset("opencl"))
    assert kernels and all(kernel.workload.is_plain for kernel in kernels)
    unverified(tmp_path / "m.onnx", graph.values, tmp_path / "out", target=preset("opencl"))
