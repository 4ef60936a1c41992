"""Random operators: their distributions, their seeds, and verification around them."""

import math
import multiprocessing

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import Notebook, build, open_source, packed, unverified_source
from tests.graphs import Graph
from tunery.arrays import write_npz
from tunery.errors import InputError, TuneryError
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.reference import run_model

COUNT = 100_000
CHANCES = np.array([0.1, 0.6, 0, 0.3])


def every_form(g):
    x = g.input("x", [3, 5], declared=["rows", 5])
    ratio, training = g.input("ratio", [], values=0.25), g.input("on", [], "bool", values=True)
    row, zero = g.input("row", [4]), np.zeros(4, np.float32)
    inner = g.loop_body(lambda _, going: [going, g.RandomUniformLike(row)])
    outer = g.loop_body(lambda _, going: [going, g.Loop(2, True, body=inner)])
    step = g.body(lambda each: [g.Add(each, g.RandomNormal(shape=[4]))], "float32", shapes=[[4]])
    then, otherwise = g.body(lambda: [g.RandomNormalLike(row)]), g.body(lambda: [row])
    with np.errstate(divide="ignore"):
        logits = np.log([CHANCES, CHANCES[::-1]], dtype=np.float32) + 50
    dropped, mask = g.Dropout(g.Relu(x), ratio, training, outputs=2, name="dropout")
    return [
        g.RandomNormalLike(x, mean=2.0, scale=3.0, output="normal"),
        g.RandomUniformLike(x, low=-1.0, high=3.0, dtype=onnx.TensorProto.DOUBLE, output="uniform"),
        g.Bernoulli(g.Mul(x, 0.3), output="coin"),
        g.Multinomial(logits, sample_size=COUNT, output="classes"),
        g.RandomNormalLike(zero, seed=7.0, output="seeded"),
        g.RandomUniformLike(ratio, dtype=onnx.TensorProto.FLOAT16, output="half"),
        g.Loop(3, True, body=outer, output="rounds"),
        g.Scan(np.zeros((3, 4), np.float32), body=step, num_scan_inputs=1, output="steps"),
        g.If(training, then_branch=then, else_branch=otherwise, output="branch"),
        dropped,
        mask,
    ]


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder, g = tmp_path_factory.mktemp("random"), Graph()
    path = g.save(folder / "m.onnx", *every_form(g))
    return path, unverified_source(open_source(path, g.values), folder / "out"), g.values


@pytest.fixture(scope="module")
def many(forms):
    _, artifact, values = forms
    return tunery.load(artifact, seed=1).run(values | {"x": np.ones((COUNT // 5, 5), np.float32)})


def assert_follows(draws, cumulative):
    """By Kolmogorov and Smirnov, at a level of 1 in 1,000."""
    shares = cumulative(np.sort(draws.ravel()).astype(np.float64))
    assert np.abs(shares - np.linspace(0, 1, draws.size)).max() < 1.95 / math.sqrt(draws.size)


def test_the_draws_have_their_distributions(many):
    assert_follows(many["normal"], lambda x: (1 + np.vectorize(math.erf)((x - 2) / 18**0.5)) / 2)
    assert_follows(many["uniform"], lambda x: (x + 1) / 4)
    assert np.isin(many["coin"], [0, 1]).all()
    assert many["coin"].mean() == pytest.approx(0.3, abs=0.005)
    shares = np.array([np.bincount(row) / COUNT for row in many["classes"]])
    assert shares == pytest.approx(np.array([CHANCES, CHANCES[::-1]]), abs=0.005)
    assert shares[0, 2] == shares[1, 1] == 0
    assert many["dropout.1"].mean() == pytest.approx(0.75, abs=0.005)
    np.testing.assert_allclose(many["dropout.0"], many["dropout.1"] / 0.75, rtol=1e-6)


def test_the_draws_are_independent(forms, many):
    _, artifact, values = forms
    inputs = values | {"x": np.ones_like(many["coin"])}
    model = tunery.load(artifact, seed=2)
    series = [many[name].ravel() for name in ("normal", "uniform", "coin", "dropout.1")]
    series += [np.roll(series[1], lag) for lag in (1, 2, 5)]
    series += [model.run(inputs)["uniform"].ravel() for _ in range(2)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 4.5 / math.sqrt(COUNT)
    for name in ("rounds", "steps"):
        assert np.unique(many[name]).size == many[name].size


def test_each_call_is_fresh_and_a_seed_repeats_the_calls(forms):
    _, artifact, values = forms

    def calls(name, **options):
        model = tunery.load(artifact, **options)
        return [model.run(values)[name].tobytes() for _ in range(2)]

    assert len({*calls("normal"), *calls("normal"), *calls("normal", seed=2**64 - 1)}) == 6
    assert calls("branch", seed=5) == calls("branch", seed=5) != calls("branch", seed=6)
    (model := tunery.load(artifact)).run(values)
    model.reseed(5)
    assert model.run(values)["branch"].tobytes() == calls("branch", seed=5)[0]
    first, second = calls("seeded")
    assert first != second
    assert calls("seeded", seed=3) == [first, second]
    with pytest.raises(InputError, match="A seed is a whole number"):
        tunery.load(artifact, seed=-1)


def test_a_forked_child_does_not_repeat_its_parent(forms):
    _, artifact, values = forms
    model, fork = tunery.load(artifact), multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    child = fork.Process(target=lambda: theirs.send(model.run(values)["normal"]))
    child.start()
    assert ours.poll(30)
    assert (ours.recv() != model.run(values)["normal"]).all()
    child.join()


@pytest.mark.parametrize(("rows", "is_training"), [(3, True), (0, True), (2, False)])
def test_the_reference_gets_the_same_draws(forms, rows, is_training):
    path, artifact, values = forms
    inputs = values | {"x": values["x"][:rows], "on": np.array(is_training)}
    outputs = tunery.load(artifact, seed=0).run(inputs)
    assert compare(outputs, next(run_model(path, inputs))).mismatch is None
    assert is_training or (outputs["dropout.0"] == np.maximum(inputs["x"], 0)).all()


def test_a_dropout_ratio_of_one_is_refused(forms):
    _, artifact, values = forms
    with pytest.raises(InputError, match=r"'dropout'.* the ratio"):
        tunery.load(artifact).run(values | {"ratio": np.float32(1)})


def noisy(folder, opset=17):
    g = Graph(opset)
    x, scale = g.input("x", [2, 8], declared=["rows", 8]), g.input("scale", [], values=0.5)
    y = g.Add(x, g.Mul(g.RandomNormalLike(x), scale), output="y")
    return g.save(folder / "m.onnx", y, g.Neg(x, output="z")), g.values


@pytest.mark.parametrize("opset", [7, 23])
def test_a_job_verifies_around_them_and_says_so(opset, tmp_path):
    (path, values), notebook = noisy(tmp_path, opset), Notebook()
    packed(open_source(path, values), tmp_path / "out", notebook)
    assert (notebook.verdict.status, notebook.verdict.max_error < 1e-5) == ("passed", True)
    (note,) = notebook.verdict.notes
    assert "random (RandomNormalLike)" in note
    assert "random (RandomNormalLike)" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(("scale", "wrong"), [(0.5, None), (0.5, "z"), (0, "y")])
def test_sample_outputs_decide_unless_they_come_from_other_draws(scale, wrong, tmp_path):
    (path, values), notebook = noisy(tmp_path), Notebook()
    values["scale"], x = np.array(scale, np.float32), values["x"]
    outputs = {"y": x + scale * x[::-1], "z": -x} | ({wrong: x + 1} if wrong else {})
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    for file, arrays in zip(samples.values(), (values, outputs), strict=True):
        write_npz(file, arrays)
    if wrong:
        with pytest.raises(TuneryError, match=f"with sample outputs: output '{wrong}'"):
            build(path, values, tmp_path / "out", notebook, **samples)
    else:
        build(path, values, tmp_path / "out", notebook, **samples)
        assert "sample outputs for 'y' come from other draws" in notebook.verdict.notes[1]
