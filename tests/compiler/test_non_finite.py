"""A NaN or an infinity reaches the outputs that read it, and no others."""

import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import tunery
from tests.compiling import HOST, Notebook, build, check_graph, operators, unverified
from tests.graphs import Graph, run_onnxruntime
from tests.kernels import any_x86, built
from tests.non_finite import NON_FINITE, assert_same, planted
from tests.workloads import EDGY_EPILOGUES, FLOAT_TEMPLATES, workload_for
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.transpose import TransposeTemplate
from tunery_compiler.kernels.cpu.winograd.floats import WinogradConvTemplate
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.workloads import Axis, Conv, Transpose
from tunery_compiler.workloads.signature import Arguments

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(candidate, seed=0, weights=lambda array: array):
    work, random = candidate.template.workload, np.random.default_rng(seed)
    data, run = TrialData(work), built(candidate)
    filters = list(map(weights, data.arrays.constants))
    cases = [(1, [value]) for value in NON_FINITE] + [(5, NON_FINITE)]
    for count, values in cases:
        for place in range(len(data.arrays.inputs)):
            inputs = list(data.arrays.inputs)
            inputs[place] = planted(inputs[place], random, count, values)
            (expected,) = work.reference(replace(data.arrays, inputs=inputs, constants=filters))
            assert_same(run(inputs, filters, data.arrays.operands), expected)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_every_template_spreads_them_as_numpy_does(template, seed):
    draw = random.Random(f"planted{template.name}{seed}")
    chosen = template(workload_for(template.name, draw), any_x86(draw, seed))
    check(Candidate(chosen, draw.choice(chosen.settings)), seed)


@pytest.mark.parametrize("outputs", [2, 3, 4])
def test_winograd_keeps_the_signs_of_tiny_weights_and_the_zeros_of_pruned_ones(outputs):
    side = Axis(size=9, kernel=3, before=1, after=1, outputs=9)
    chosen = WinogradConvTemplate(Conv(batch=2, y=side, x=side, channels=8, filters=35), HOST)
    knobs = next(knobs for knobs in chosen.settings if knobs["outputs"] == outputs)
    factors = np.random.default_rng(0).choice(np.float32([1, 1e-12, 0]), (3, 3, 8, 35))
    check(Candidate(chosen, knobs), weights=lambda array: array * factors)


@pytest.mark.parametrize("name", ["max_pool", "attention", "normalise", "softmax"])
def test_metaschedules_kernels_spread_them_too(name):
    template = AutoScheduleTemplate(workload_for(name, random.Random(f"scheduled{name}")), HOST)
    check(Candidate(template, template.knobs_of(template.sketches()[0])))


@pytest.mark.parametrize("scheduled", [False, True], ids=["template", "metaschedule"])
@pytest.mark.parametrize("name", EDGY_EPILOGUES)
def test_epilogues_keep_them(name, scheduled):
    work = Transpose(batch=1, rows=2, columns=HOST.lanes + 1, epilogue=EDGY_EPILOGUES[name])
    template = (AutoScheduleTemplate if scheduled else TransposeTemplate)(work, HOST)
    knobs = template.knobs_of(template.sketches()[0]) if scheduled else template.settings[0]
    run = built(Candidate(template, knobs))
    for value in NON_FINITE:
        inputs = [np.full(work.input_shapes[0], value, np.float32)]
        assert_same(run(inputs, [], []), *work.reference(Arguments(inputs, (), (), ())))


def windows(x, size):
    axes = tuple(range(2, x.ndim))
    seen = np.lib.stride_tricks.sliding_window_view(x, [size] * len(axes), axes)
    return seen, tuple(range(x.ndim, seen.ndim))


def scaled_conv(g, x):
    padded = g.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1])
    return g.batch_norm(g.Conv(padded, g.weights(8, 8, 3, 3)), 8)


IMAGE, VOLUME = [2, 8, 6, 32], [1, 2, 4, 4, 5]
# ONNX Runtime's maxima pass over NaN, so NumPy is the reference for those.
OPERATORS = {
    "max_pool": (
        IMAGE,
        lambda g, x: g.MaxPool(x, kernel_shape=[3, 3]),
        lambda x: np.max(*windows(x, 3)),
    ),
    "max_pool_3d": (
        VOLUME,
        lambda g, x: g.MaxPool(x, kernel_shape=[2] * 3),
        lambda x: np.max(*windows(x, 2)),
    ),
    "global_max_pool": (
        IMAGE,
        lambda g, x: g.GlobalMaxPool(x),
        lambda x: x.max((2, 3), keepdims=True),
    ),
    "global_max_pool_3d": (
        VOLUME,
        lambda g, x: g.GlobalMaxPool(x),
        lambda x: x.max((2, 3, 4), keepdims=True),
    ),
    "max_of_rows": (
        IMAGE,
        lambda g, x: g.ReduceMax(x, axes=[3]),
        lambda x: x.max(3, keepdims=True),
    ),
    "min_of_columns": (
        IMAGE,
        lambda g, x: g.ReduceMin(x, axes=[1]),
        lambda x: x.min(1, keepdims=True),
    ),
    "mean": (
        IMAGE,
        lambda g, x: g.ReduceMean(x, axes=[1, 3]),
        lambda x: x.mean((1, 3), keepdims=True),
    ),
    "relu": (IMAGE, lambda g, x: g.Relu(x), lambda x: np.maximum(x, 0)),
    "clip": (IMAGE, lambda g, x: g.Clip(x, 0.0, 6.0), lambda x: np.clip(x, 0, 6)),
    "softmax": (VOLUME, lambda g, x: g.Softmax(x, axis=2), lambda x: special.softmax(x, 2)),
    "cumsum": (IMAGE, lambda g, x: g.CumSum(x, 3), lambda x: x.cumsum(3)),
    "padded_and_scaled_conv": (IMAGE, scaled_conv, None),
    "repeated_pixels": (IMAGE, lambda g, x: g.Resize(x, "", np.float32([1, 1, 2, 2])), None),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_spread_them_as_their_reference_does(name, tmp_path):
    graph, (shape, operator, reference) = Graph(), OPERATORS[name]
    y = operator(graph, graph.input("x", shape))
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))
    for count in (1, 2, 4, 8, 16, 32):
        x = planted(graph.values["x"], graph.random, count)
        expected = reference(x) if reference else run_onnxruntime(path, {"x": x})[y]
        assert_same(model.run({"x": x})[y], expected)


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric"])
def test_interpolation_spreads_them_to_the_outputs_that_give_them_a_share(coordinates, tmp_path):
    graph = Graph()
    x, mode = graph.input("x", [1, 2, 4, 5]), {"coordinate_transformation_mode": coordinates}
    y = graph.Resize(x, "", "", [1, 2, 7, 10], mode="linear", **mode)
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(build(path, graph.values, tmp_path / "out"))
    usual = model.run(graph.values)[y]
    for pixel in np.ndindex(4, 5):
        spot = np.zeros_like(graph.values["x"])
        spot[0, 1, *pixel] = 1
        reads = run_onnxruntime(path, {"x": spot})[y] > 1e-5
        for value in NON_FINITE:
            actual = model.run({"x": np.where(spot, np.float32(value), graph.values["x"])})[y]
            assert_same(actual, np.where(reads, value, usual))


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrence_saturates_on_infinity_and_carries_nan_forward(operator, gates, tmp_path):
    graph = Graph()
    x, weights = graph.input("x", [6, 3, 4]), (graph.weights(1, gates * 5, n) for n in (4, 5))
    y = getattr(graph, operator)(x, *weights, hidden_size=5)
    path = graph.save(tmp_path / "m.onnx", y)
    model, x = tunery.load(build(path, graph.values, tmp_path / "out")), graph.values["x"].copy()
    x[2, 0, 1] = 1e30
    expected = model.run({"x": x})[y]
    x[2, 0, 1], x[3, 1, 0], expected[3:, 0, 1] = np.inf, np.nan, np.nan

    assert_same(model.run({"x": x})[y], expected)


QUERIES, KEYS, LOWEST = 21, 150, float(np.finfo(np.float32).min)
MASKINGS = {
    "kept": lambda where, add, s, m, fill: where(m["keep"], s, fill),
    "filled": lambda where, add, s, m, fill: where(m["hide"], fill, s),
    "added_first": lambda where, add, s, m, fill: where(m["keep"], add(s, m["bias"]), fill),
    "added_last": lambda where, add, s, m, fill: add(where(m["keep"], s, fill), m["bias"]),
    "twice": lambda where, add, s, m, fill: where(m["hide"], fill, where(m["keep"], s, LOWEST)),
}


def attend(graph, masking, fill, guarded):
    scores = graph.MatMul("q", graph.Transpose("k", perm=[0, 2, 1]))
    masks = {name: name for name in ("keep", "hide", "bias")}
    weights = graph.Softmax(masking(graph.Where, graph.Add, scores, masks, fill))
    return graph.MatMul(
        graph.Where(graph.IsNaN(weights), 0.0, weights) if guarded else weights, "v"
    )


def attention_inputs():
    """Keys 0 to 99 are hidden from every query, and all from the first by `keep`."""
    graph = Graph()
    for name, rows in (("q", QUERIES), ("k", KEYS), ("v", KEYS)):
        graph.input(name, [2, rows, 8])
    keep = graph.random.random((QUERIES, KEYS)) < 0.7
    keep[:, :100] = keep[0] = False
    graph.input("keep", keep.shape, "bool", values=keep)
    graph.input("hide", [KEYS], "bool", values=np.arange(KEYS) < 100)
    graph.input("bias", [KEYS], values=np.where(np.arange(KEYS) == 120, LOWEST, 0.5))
    return graph


@pytest.mark.parametrize(
    ("form", "fill", "guarded"),
    [
        *((form, *rest) for form in MASKINGS for rest in [(-np.inf, True), (LOWEST, False)]),
        ("kept", -np.inf, False),
        ("kept", -1e9, False),
        ("filled", -1e4, True),
    ],
)
def test_a_where_selects_among_attentions_scores(form, fill, guarded, tmp_path):
    graph = attention_inputs()
    y = attend(graph, MASKINGS[form], fill, guarded)
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))
    assert ("tunery_attention" in (tmp_path / "out/graph.json").read_text()) == (fill < -1e30)
    places = {"k": [(3, 0), (99, 1), (120, 2), (149, 0)], "q": [(0, 0), (20, 0)], "v": [(5, 1)]}

    for name, place in ((key, each) for key, listed in places.items() for each in listed):
        for value in (np.nan, np.inf, -np.inf, 3e37) if name == "k" else (np.nan, np.inf):
            given = graph.values | {name: graph.values[name].copy()}
            given[name][1, *place] = value
            if name == "v":  # Also for a query whose weights are zeroed.
                given["q"] = given["q"] * np.float32([1, np.nan, *[1] * (QUERIES - 2)])[:, None]
            scores = given["q"] @ given["k"].swapaxes(1, 2)
            weights = special.softmax(MASKINGS[form](np.where, np.add, scores, given, fill), -1)
            expected = (np.nan_to_num(weights) if guarded else weights) @ given["v"]
            assert_same(model.run(given)[y], expected)


def test_a_query_whose_weights_are_zeroed_by_a_flag_still_reads_the_values(tmp_path):
    g = attention_inputs()
    scores = g.Where("keep", g.MatMul("q", g.Transpose("k", perm=[0, 2, 1])), -np.inf)
    flags = g.input("flags", [QUERIES, 1], "bool", values=np.arange(QUERIES) < 2)
    y = g.MatMul(g.Where(flags, 0.0, g.Softmax(scores)), "v")
    model = tunery.load(unverified(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out"))
    assert "tunery_attention" in (tmp_path / "out/graph.json").read_text()
    g.values["v"][0, 5, 1], g.values["v"][1, 7, 2], g.values["v"][1, :, 3] = np.nan, np.inf, 3e38

    zeroed = model.run(g.values)[y][:, :2]

    expected = np.zeros_like(zeroed)
    expected[0, :, 1] = expected[1, :, 2] = np.nan
    np.testing.assert_array_equal(zeroed, expected)


def test_attention_that_adds_and_attention_that_selects_share_their_records(tmp_path):
    graph = attention_inputs()
    adding = attend(graph, lambda _, add, s, m, fill: add(s, m["bias"]), None, False)
    outputs = adding, attend(graph, MASKINGS["filled"], -np.inf, False)
    notebook = Notebook()

    calls = check_graph(graph, outputs, tmp_path, notebook=notebook, trials=4)

    assert operators(calls).count("attention") == 2
    (key,) = {r.key for r in notebook.records if r.workload.get("operator") == "attention"}
    assert not {"selects", "selector"} & set(
        next(r for r in notebook.records if r.key == key).workload
    )
    given = graph.values | {"k": graph.values["k"].copy()}
    given["k"][:, 0] = np.nan
    added, selected = tunery.load(tmp_path / "out").run(given).values()
    assert np.isnan(added).all() and np.isfinite(selected).all()


def test_an_infinite_weight_gives_infinities(tmp_path):
    g = Graph()
    weights = g.weights(32, 32, 3, 3)
    weights[5, 7, 1, 1] = np.inf
    path = g.save(tmp_path / "m.onnx", y := g.Conv(g.input("x", [1, 32, 16, 16]), weights))

    result = tunery.load(unverified(path, g.values, tmp_path / "out")).run(g.values)[y]

    assert np.array_equal(result[0, 5], np.inf * g.values["x"][0, 7, 1:-1, 1:-1])
    assert np.isfinite(np.delete(result, 5, axis=1)).all()
