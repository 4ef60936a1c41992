"""The parts of the search for precisions: errors and margins, int8's numbers, and the frontier."""

import itertools
import math
import time

import numpy as np
import pytest

from tests.compiling import source_of
from tests.graphs import Graph, run_onnxruntime
from tests.memory import peak_bytes
from tests.narrow_graphs import distance, narrowed
from tunery.arrays import write_npz
from tunery_compiler.narrowing import quantising
from tunery_compiler.narrowing.budget import Budget, NothingToGain
from tunery_compiler.narrowing.calibration import Calibration
from tunery_compiler.narrowing.errors import Gap, OutputError, gap
from tunery_compiler.narrowing.float_model import FloatModel
from tunery_compiler.narrowing.frontier import frontier
from tunery_compiler.narrowing.inputs import split
from tunery_compiler.narrowing.layers import Layer, layers_of
from tunery_compiler.narrowing.pieces import PiecewiseModel
from tunery_compiler.verification.reference import run_model

F = np.float32


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (F([3, 5]), F([3, 4]), 0.2),
        (F([3, 5, np.nan, -np.inf]), F([3, 4, np.nan, -np.inf]), 0.2),
        (F([3, np.nan]), F([3, 4]), math.inf),
        (F([3, 4]), F([3, np.inf]), math.inf),
        (F([3e30, 5e30]), F([3e30, 4e30]), 0.2),
        (F([1e-9]), F([0]), math.inf),
        (F([0]), F([0]), 0),
        (F([]), F([]), 0),
        (F([3, 4, 0]), F([3, 4]), 1),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([True, True], [True, False], 0.5),
        ([1, 2], [1, 2, 3], 1),
    ],
)
def test_the_error_of_values_and_of_labels(actual, expected, error):
    found = gap(np.asarray(actual), np.asarray(expected))
    assert OutputError.of([found, found]).measured == pytest.approx(error)


@pytest.mark.parametrize(("inputs", "spread"), [(3, 0.1), (22, 0.3), (22, 0.8)])
def test_the_bound_holds_on_new_inputs_where_the_measurement_does_not(inputs, spread):
    random, truth = np.random.default_rng(0), 0.01 * math.exp(spread**2 / 4)

    def drawn():
        sizes = random.uniform(1, 3, inputs)
        differences = 1e-4 * sizes * random.lognormal(0, spread, inputs)
        return OutputError.of([Gap(*each, False) for each in zip(differences, sizes, strict=True)])

    errors = [drawn() for _ in range(400)]
    assert np.mean([each.measured >= truth for each in errors]) < 0.55
    assert np.mean([each.bound(inputs) >= truth for each in errors]) > 0.9
    assert np.mean([1.1 * each.bound(inputs) >= truth for each in errors]) > 0.98


def test_a_few_unchanged_labels_prove_little():
    unchanged = OutputError.of([Gap(0, 1, True)] * 2)
    assert [unchanged.bound(n) for n in (3, 19, 199)] == [0.25, 0.05, 0.005]


@pytest.mark.parametrize("count", [8, 9, 64, 5000])
def test_no_input_is_in_two_parts(count):
    parts = split(dict.fromkeys(map(str, range(count))))
    names = [[file.name for file in part] for part in vars(parts).values()]
    assert len(set(itertools.chain(*names))) == sum(map(len, names)) == min(count, 3 * 512)
    assert len(parts.held_out) >= len(parts.guiding) >= 3 and len(parts.fitting) >= 2


def errors_of_a_layer(tmp_path, values, precision):
    """Its relative error, and that of its mean."""
    graph = Graph()
    y = graph.MatMul(graph.input("x", values.shape, values=values), graph.weights(64, 48))
    path = graph.save(tmp_path / "m.onnx", y)
    file, _ = narrowed(path, graph.values, tmp_path / "n.onnx", precision)
    actual, expected = (next(run_model(each, graph.values))[y] for each in (file, path))
    return distance(actual, expected), distance(actual.mean(0), expected.mean(0))


@pytest.mark.parametrize("precision", ["int8", "int8_rows"])
def test_balancing_tames_an_outlying_channel(precision, tmp_path, monkeypatch):
    values = np.random.default_rng(0).standard_normal((200, 64)) * ([40] + [1] * 63)
    balanced, _ = errors_of_a_layer(tmp_path, values, precision)
    monkeypatch.setattr(quantising, "_balance", lambda *_: np.ones(64, F))
    assert balanced < 0.6 * errors_of_a_layer(tmp_path, values, precision)[0]


def test_the_bias_is_corrected_for_the_weights_rounding(tmp_path):
    values = np.random.default_rng(0).uniform(0, 1, (200, 64))
    error, error_of_mean = errors_of_a_layer(tmp_path, values, "int8_weights")
    assert error_of_mean < 1e-5 and error > 1e-3


def test_each_plan_of_the_frontier_is_the_fastest_for_its_error():
    random, names = np.random.default_rng(0), ["float32", "bfloat16", "int8_rows", "int8"]
    layers = [Layer(number, None, None) for number in range(5)]
    keys = list(itertools.product(layers, names))
    seconds = dict(zip(keys, 1.1 ** random.permutation(len(keys)), strict=True))
    errors = {key: random.uniform(0, 1) for key in keys if key[1] != "float32"}

    def totals(plan):
        own = list(zip(layers, plan, strict=True))
        return sum(map(seconds.get, own)), math.sqrt(sum(errors.get(key, 0) for key in own))

    everything, found = (
        list(map(totals, itertools.product(names, repeat=5))),
        frontier(layers, seconds, errors),
    )
    assert found[0].error == 0 and found[-1].seconds == min(everything)[0]
    for plan, *forecast in found:
        assert tuple(forecast) == totals(plan)
        assert forecast[0] == min(time for time, error in everything if error <= forecast[1])


def test_a_model_that_breaks_the_optimiser_is_calibrated_without_it(tmp_path):
    graph = Graph()
    x = graph.Clip(graph.Relu(graph.input("x", [2, 4], "float64")), np.array(-1.0), np.array(0.5))
    y = graph.MatMul(graph.Cast(x, to=1), graph.weights(4, 4))
    path = graph.save(tmp_path / "m.onnx", y)
    with pytest.raises(Exception, match="FuseReluClip"):
        run_onnxruntime(path, graph.values)
    write_npz(file := tmp_path / "x.npz", graph.values)
    model = FloatModel(source_of(path, graph.values), tmp_path)
    inputs, layers = split(dict.fromkeys("abc", file)), layers_of(model)
    calibration = Calibration(inputs, Budget(600, time.monotonic, id), path, tmp_path)

    assert all(calibration.examples())
    assert calibration.statistics(PiecewiseModel(model, layers, []), layers)[layers[0]].rows == 2


def test_an_operator_that_no_newer_opset_has_is_named_as_the_obstacle(tmp_path):
    graph = Graph(opset=8)
    path = graph.save(tmp_path / "m.onnx", graph.Scale(graph.input("x", [2]), scale=2.0))

    with pytest.raises(NothingToGain, match="opset 13, which has no Scale"):
        FloatModel(source_of(path, graph.values), tmp_path)


def test_calibrating_on_more_inputs_takes_no_more_memory(tmp_path):
    graph = Graph()
    y = graph.MatMul(graph.input("x", [200, 64]), graph.weights(64, 640))
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(graph.Relu(y), graph.weights(640, 640)))
    write_npz(file := tmp_path / "x.npz", graph.values)
    model = FloatModel(source_of(path, graph.values), tmp_path)
    layers = layers_of(model)

    def calibrate(count):
        inputs = split(dict.fromkeys(map(str, range(count)), file))
        calibration = Calibration(inputs, Budget(600, time.monotonic, id), path, tmp_path)
        calibration.examples()
        seen = calibration.statistics(PiecewiseModel(model, layers, []), layers)
        assert seen[layers[1]].rows == 200 * count // 3

    assert peak_bytes(lambda: calibrate(240)) < 1.5 * peak_bytes(lambda: calibrate(24)) + 2**20
