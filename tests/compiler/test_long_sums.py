"""Sums and normalisations against float64, on data that is flat or far from zero."""

import random

import numpy as np
import pytest
from scipy import special

import tunery
from tests.compiling import HOST, unverified
from tests.graphs import Graph
from tests.kernels import any_x86, built
from tests.long_sums import LONG_WORKLOADS, assert_close, awkward
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import templates_for
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.kernels.scheduled.template import ScheduleTemplate
from tunery_compiler.tir.sums import Sums


def check(candidate):
    work, run = candidate.template.workload, built(candidate)
    for x in awkward(work.input_shapes[0]):
        assert_close(run([x]), work.compute(x.astype(float)))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", LONG_WORKLOADS)
def test_templates_do_not_drift(name, seed):
    draw = random.Random(f"{name}{seed}")
    (template,) = templates_for(LONG_WORKLOADS[name], any_x86(draw, seed))
    check(Candidate(template, draw.choice(template.settings)))


@pytest.mark.parametrize("name", LONG_WORKLOADS)
def test_metaschedules_kernels_do_not_drift(name):
    template = AutoScheduleTemplate(LONG_WORKLOADS[name], HOST)
    check(Candidate(template, template.knobs_of(template.sketches()[-1])))


@pytest.mark.parametrize("float64", ["slow", "absent"])
@pytest.mark.parametrize("name", ["layer_norm", "softmax", "wide_pool"])
def test_the_definitions_for_gpus_do_not_drift(name, float64):
    class OnThisCpu(ScheduleTemplate):
        sums = Sums(float64)
        accepts = schedule = staticmethod(lambda *_: None)
        space = staticmethod(lambda: [{}])

    check(Candidate(OnThisCpu(LONG_WORKLOADS[name], HOST), {}))


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def spelled_out(g, x):
    two, epsilon = (g.values[x].dtype.type(number) for number in (2, 1e-5))
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, two), [-1]), epsilon)))


def ones(*shape):
    return np.ones(shape, np.float32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def behind_a_size(g, x):
    """Only a run shows how many rows there are."""
    return g.Slice(x, [0], g.input("end", [1], "int64", values=[2**20]), [0])


ROW, PRIME, COLUMN, IMAGE = [2, 200_000], [2, 100_003], [100_000, 8], [1, 4, 300, 300]
OPERATORS = {
    "sum": (ROW, lambda g, x: g.ReduceSum(x, [1]), lambda x: x.sum(1)),
    "sum_of_columns": (COLUMN, lambda g, x: g.ReduceSum(x, [0]), lambda x: x.sum(0)),
    "sum_of_open_size": (
        COLUMN,
        lambda g, x: g.ReduceSum(behind_a_size(g, x), [0]),
        lambda x: x.sum(0),
    ),
    "mean": (PRIME, lambda g, x: g.ReduceMean(x), np.mean),
    "mean_of_image": (IMAGE, lambda g, x: g.ReduceMean(x, [2, 3]), lambda x: x.mean((2, 3))),
    "mean_as_pooling": (
        IMAGE,
        lambda g, x: g.ReduceMean(g.Neg(x), [2, 3]),
        lambda x: -x.mean((2, 3)),
    ),
    "l1": (PRIME, lambda g, x: g.ReduceL1(x, [1]), lambda x: abs(x).sum(1)),
    "l2": (ROW, lambda g, x: g.ReduceL2(x, [1]), lambda x: np.linalg.norm(x, axis=1)),
    "squares": (COLUMN, lambda g, x: g.ReduceSumSquare(x, [0]), lambda x: (x * x).sum(0)),
    "log_sum_exp": (
        PRIME,
        lambda g, x: g.ReduceLogSumExp(x, [1]),
        lambda x: special.logsumexp(x, 1),
    ),
    "einsum": (PRIME, lambda g, x: g.Einsum(x, equation="ij->i"), lambda x: x.sum(1)),
    "cumsum": (ROW, lambda g, x: g.CumSum(x, 1), lambda x: x.cumsum(1)),
    "pool_of_volume": (
        [1, 1, 50, 50, 50],
        lambda g, x: g.AveragePool(x, kernel_shape=[50] * 3),
        np.mean,
    ),
    "softmax": (COLUMN, lambda g, x: g.Softmax(x, axis=0), lambda x: special.softmax(x, 0)),
    "log_softmax": (PRIME, lambda g, x: g.LogSoftmax(x), lambda x: special.log_softmax(x, 1)),
    "layer_norm": (
        [3, 768],
        lambda g, x: g.LayerNormalization(x, ones(768)),
        lambda x: standardised(x, 1),
    ),
    "layer_norm_of_short_rows": (
        [3, 7],
        lambda g, x: g.LayerNormalization(x, ones(7)),
        lambda x: standardised(x, 1),
    ),
    "layer_norm_of_open_size": (
        [3, 768],
        lambda g, x: g.LayerNormalization(behind_a_size(g, x), ones(768)),
        lambda x: standardised(x, 1),
    ),
    "layer_norm_spelled_out": ([3, 1000], spelled_out, lambda x: standardised(x, 1)),
    "rms_norm_of_open_size": (
        PRIME,
        lambda g, x: g.RMSNormalization(behind_a_size(g, x), ones(PRIME[1])),
        lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5),
    ),
    "instance_norm": (
        IMAGE,
        lambda g, x: g.InstanceNormalization(x, ones(4), zeros(4)),
        lambda x: standardised(x, (2, 3)),
    ),
    "group_norm": (
        IMAGE,
        lambda g, x: g.GroupNormalization(x, ones(4), zeros(4), num_groups=2),
        lambda x: standardised(x.reshape(2, -1), 1),
    ),
    "mean_variance_norm": (
        IMAGE,
        lambda g, x: g.MeanVarianceNormalization(x),
        lambda x: (x - x.mean((2, 3), keepdims=True)) / (x.std((2, 3), keepdims=True) + 1e-9),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_do_not_drift(name, tmp_path):
    graph, (shape, operator, reference) = Graph(opset=23), OPERATORS[name]
    y = operator(graph, graph.input("x", shape))
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))
    for x in awkward(shape):
        actual = model.run(graph.values | {"x": x})[y]
        assert_close(actual.ravel(), np.ravel(reference(x.astype(float))))


@pytest.mark.parametrize("name", ["mean", "mean_of_image", "layer_norm_spelled_out"])
def test_float16_is_rounded_only_once(name, tmp_path):
    graph, (shape, operator, reference) = Graph(opset=23), OPERATORS[name]
    y = operator(graph, graph.input("x", shape, "float16"))
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))
    for x in awkward(shape, np.float16):
        expected = np.ravel(reference(x.astype(float)))
        np.testing.assert_allclose(model.run({"x": x})[y].ravel(), expected, rtol=5e-4, atol=1e-5)
