"""Models that magnify rounding are judged by the reference's own spread, up to a cap."""

import numpy as np
import pytest

from tests.compiler.test_second_opinions import verifier_for
from tests.compiling import Notebook, build, open_source
from tests.graphs import Graph, run_onnxruntime
from tunery.errors import TuneryError
from tunery_compiler.cases import case_of
from tunery_compiler.verification.check import check_outputs
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.reference import run_model


def oscillator(pitch=1885.0, steps=256):
    g = Graph()
    x = g.input("x", [steps, 64], declared=["steps", 64])
    g.layer = g.weights(1, 64).T
    phase = g.CumSum(g.Softplus(g.MatMul(x, g.layer)), np.array(0))
    return g, g.Sin(g.Mul(phase, pitch), output="y")


def wave(g, x, pitch=1885.0, fault=lambda values: values):
    """As another runtime rounds it. The `fault` is in its matrix product."""
    rates = np.logaddexp(0, fault(x @ g.layer))
    return np.sin(np.cumsum(rates, 0, np.float64).astype(np.float32) * np.float32(pitch))


def with_row(values, row, value):
    return np.where(np.arange(len(values))[:, None] == row, np.float32(value), values)


def test_a_job_passes_and_says_how(tmp_path):
    (g, y), notebook = oscillator(), Notebook()
    build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out", notebook)
    verdict = notebook.verdict
    assert verdict.status == "passed" and 1e-2 < verdict.max_error < 4 * verdict.rounding_spread
    assert "'y' magnifies rounding" in verdict.notes[0]


@pytest.mark.parametrize("has_samples", [False, True])
def test_a_wrong_kernel_still_fails(has_samples, tmp_path):
    g, y = oscillator()
    expected = run_onnxruntime(g.save(tmp_path / "m.onnx", y), g.values)
    verifier = verifier_for(g, y, tmp_path, expected[y] if has_samples else None)
    right = wave(g, x := g.values["x"])
    assert compare({y: right}, expected).mismatch
    assert verifier.judge({y: right}).comparison.mismatch is None
    for wrong in (
        wave(g, x, fault=lambda values: values * np.float32(1.001)),
        wave(g, x, fault=lambda values: with_row(values, 254, 0)),
        wave(g, with_row(x.T, 63, 0).T),
        with_row(right, np.abs(right).argmax(), 0),
        right * np.float32(1.1),
        with_row(right, 7, np.nan),
    ):
        comparison = verifier.judge({y: wrong}).comparison
        assert comparison.mismatch and not comparison.is_beyond_cap


def test_beyond_the_cap_a_job_fails_and_says_why(tmp_path):
    g, y = oscillator(pitch=1e6)
    with pytest.raises(TuneryError, match="'y' magnifies rounding too much to be checked"):
        build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out")


def test_other_sizes_that_are_beyond_the_cap_are_left_out(tmp_path):
    g, y = oscillator(pitch=4000.0)
    case = case_of(open_source(g.save(tmp_path / "m.onnx", y), g.values))
    answers = [{y: wave(g, each.inputs["x"], 4000.0)} for each in case.at_every_size]
    check, failure = check_outputs(answers, case.source, [case], in_float16=False)
    assert (check.status, failure) == ("passed", None)
    assert "at x 4096x64 were left out" in check.notes[-1]
    assert {"x": [4096, 64]} not in check.input_shapes


def test_a_tie_that_tips_one_value_excuses_no_other(tmp_path):
    g = Graph()
    x = g.input("x", [200], values=[0.5, *g.random.uniform(0.6, 1.4, 199)])
    y = g.Add(x, g.Floor(g.Add(x, 0.5)))
    verifier = verifier_for(g, y, tmp_path)
    wrong = next(run_model(tmp_path / "m.onnx", g.values))[y] + np.float32(np.arange(200) == 9) / 2
    assert verifier.judge({y: wrong}).comparison.mismatch


@pytest.mark.parametrize(("gain", "passes"), [(2e4, True), (1e6, False)])
def test_a_few_values_that_magnify_rounding_earn_one_percent_at_most(gain, passes, tmp_path):
    g = Graph()
    x = g.input("x", [400], values=[*[1] * 20, *g.random.uniform(2, 3, 380)])
    y = g.Tanh(g.Mul(g.Sub(g.Add(x, 0.5), 1.5), gain))
    ulp = np.where(np.arange(400) == 0, np.float32(2**-23), 0)
    other = np.tanh((g.values["x"] + ulp - 1) * np.float32(gain))
    assert (verifier_for(g, y, tmp_path).judge({y: other}).comparison.mismatch is None) == passes
