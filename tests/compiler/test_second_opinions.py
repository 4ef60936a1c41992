"""What verification does before it fails a job, or gives one up."""

import numpy as np
import onnx
import pytest

from tests.compiling import Notebook, build, source_of
from tests.graphs import Graph, run_onnxruntime
from tunery.errors import TuneryError
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.float64 import in_float64
from tunery_compiler.verification.reference import reference_case, run_model
from tunery_compiler.verification.verdicts import Verifier

FLAT = np.full((1, 2, 1500, 1500), 0.1, np.float32)


def verifier_for(graph, output, folder, expected=None):
    samples = {"sample_inputs": folder / "x.npz"}
    np.savez(folder / "x.npz", **graph.values)
    if expected is not None:
        samples["sample_outputs"] = folder / "y.npz"
        np.savez(folder / "y.npz", **{output: expected})
    path = graph.save(folder / "m.onnx", output)
    return Verifier(reference_case(source_of(path, graph.values, **samples)))


DRIFTING = {
    "ReduceMean": lambda g, x: g.ReduceMean(x, axes=[2, 3]),
    "GlobalAveragePool": lambda g, x: g.GlobalAveragePool(x),
    "AveragePool": lambda g, x: g.AveragePool(x, kernel_shape=[1499, 1499], strides=[2, 2]),
}


@pytest.mark.parametrize("operator", DRIFTING)
def test_float64_decides_where_onnx_runtime_drifts(operator, tmp_path):
    g = Graph()
    y = DRIFTING[operator](g, g.input("x", FLAT.shape, values=FLAT))
    verifier, exact = verifier_for(g, y, tmp_path), FLAT[:, :, :1, :1]
    assert compare({y: exact}, run_onnxruntime(tmp_path / "m.onnx", g.values)).mismatch

    verdict = verifier.judge({y: exact})
    assert verdict.comparison.mismatch is None and verdict.reference.endswith("in float64")
    wrong = verifier.judge({y: exact * np.float32(1.1)})
    assert wrong.comparison.mismatch and wrong.onnxruntime_disagrees


def test_a_job_names_the_reference_that_decided(tmp_path):
    """ONNX Runtime's sigmoid is off by up to 1e-7, which is all of a small probability."""
    g, notebook = Graph(), Notebook()
    y = g.Sigmoid(g.Sub(g.input("x", [4, 50]), 16.0))
    build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out", notebook)
    assert notebook.verdict.status == "passed" and notebook.verdict.max_error < 1e-5
    assert notebook.verdict.reference.endswith("in float64")


def test_a_layer_norm_that_is_more_exact_than_onnx_runtimes_passes(tmp_path):
    g, notebook = Graph(), Notebook()
    x = g.input("x", [4, 768], values=1000.1 + 1e-3 * g.random.standard_normal((4, 768)))
    path = g.save(tmp_path / "m.onnx", g.LayerNormalization(x, np.ones(768, np.float32)))
    np.savez(tmp_path / "x.npz", **g.values)
    build(path, g.values, tmp_path / "out", notebook, sample_inputs=tmp_path / "x.npz")
    assert notebook.verdict.reference.endswith("in float64") and notebook.verdict.max_error < 1e-5


def test_float64_does_not_overrule_sample_outputs(tmp_path):
    g = Graph()
    y = g.Neg(g.input("x", [20]))
    verifier = verifier_for(g, y, tmp_path, expected=g.values["x"])
    right, wrong = (verifier.judge({y: factor * g.values["x"]}) for factor in (-1, 2))
    assert right.comparison.mismatch and right.onnxruntime_disagrees is False
    assert wrong.comparison.mismatch and wrong.onnxruntime_disagrees is True


def test_whether_onnx_runtime_disagrees_is_unknown_if_it_cannot_run_the_model(tmp_path):
    g = Graph()
    y = g.Conv(g.input("x", [1, 1, 4], "float64"), np.ones((1, 1, 2)))
    verdict = verifier_for(g, y, tmp_path, np.ones((1, 1, 3))).judge({y: np.zeros((1, 1, 3))})
    assert verdict.comparison.mismatch and verdict.onnxruntime_disagrees is None


def test_a_model_that_breaks_the_optimiser_is_verified_without_it(tmp_path):
    g, notebook = Graph(), Notebook()
    y = g.Clip(g.Relu(g.input("x", [9], "float64")), np.float64(-1).reshape(()), np.array(0.5))
    for weights in g.initializers:
        array = onnx.numpy_helper.to_array(weights).astype(np.float64)
        weights.CopyFrom(onnx.numpy_helper.from_array(array, weights.name))
    path = g.save(tmp_path / "m.onnx", y)
    with pytest.raises(Exception, match="FuseReluClip"):
        run_onnxruntime(path, g.values)
    build(path, g.values, tmp_path / "out", notebook)
    assert notebook.verdict.status == "passed"
    assert notebook.verdict.reference.endswith("with its optimiser off")


@pytest.mark.parametrize("opset", [9, 17, 23])
def test_a_channel_that_cancels_to_nearly_zero_passes(opset, tmp_path):
    """Its terms are 30 times those of the other channels, and their sum is only rounding."""
    g = Graph(opset)
    half = g.random.standard_normal((1000, 64))
    weights = g.weights(128, 4)
    weights[:, 0] = 100 * np.concatenate([weights[:64, 0], -weights[:64, 0]])
    y = g.MatMul(g.input("x", [1000, 128], values=np.hstack([half, half])), weights)
    verifier = verifier_for(g, y, tmp_path)
    backwards = np.cumsum(g.values["x"][:, ::-1, None] * weights[::-1], axis=1)[:, -1]
    assert compare({y: backwards}, run_onnxruntime(tmp_path / "m.onnx", g.values)).mismatch

    result = verifier.judge({y: backwards}).comparison
    assert result.mismatch is None and result.spread > 0
    assert verifier.judge({y: backwards + np.float32([0.1, 0, 0, 0])}).comparison.mismatch


def test_noise_leaves_a_mask_exact(tmp_path):
    """Else one minus the mask, times -1e9, would excuse any logit."""
    g = Graph()
    logits = g.MatMul(g.input("x", [4, 8]), g.weights(8, 30))
    mask = g.input("mask", [4, 30], values=g.random.random((4, 30)) < 0.5)
    y = g.Add(logits, g.Mul(g.Sub(1.0, mask), -1e9))
    verifier = verifier_for(g, y, tmp_path)
    (right,) = run_onnxruntime(tmp_path / "m.onnx", g.values).values()
    assert verifier.judge({y: np.where(right > -1e8, 1.01 * right, right)}).comparison.mismatch


def test_a_quantised_models_label_may_be_either_of_a_tie_and_no_other(tmp_path):
    g = Graph()
    steps = g.QuantizeLinear(g.input("x", [4], values=[2.5, 0, 1, 3]), 1.0, np.uint8(0))
    y = g.ArgMax(g.DequantizeLinear(steps, 1.0, np.uint8(0)))
    verifier = verifier_for(g, y, tmp_path)
    passes = [not verifier.judge({y: np.array([n])}).comparison.mismatch for n in range(4)]
    assert passes == [True, False, False, True]


LAYERS = {
    "InstanceNormalization": lambda g, x: g.InstanceNormalization(x, *g.typed(2, 4), epsilon=0.1),
    "AveragePool": lambda g, x: g.AveragePool(
        x, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 2, 1], ceil_mode=1
    ),
    "GlobalAveragePool": lambda g, x: g.GlobalAveragePool(x),
    "grouped ConvTranspose": lambda g, x: g.ConvTranspose(x, g.typed(4, 2, 3, 3), group=2),
    "BatchNormalization": lambda g, x: g.BatchNormalization(x, *abs(g.typed(4, 4))),
    "TopK": lambda g, x: g.TopK(g.Tanh(x), [2], outputs=2)[0],
    "If": lambda g, x: g.If(
        np.array(True),
        then_branch=g.body(lambda: [g.Softmax(g.Neg(x))]),
        else_branch=g.body(lambda: [g.Neg(x)]),
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("opset", "dtype"), [(11, "float32"), (18, "float16"), (22, "float32")])
def test_the_model_in_float64_is_the_same_model(layer, opset, dtype, tmp_path):
    g = Graph(opset)
    g.typed = lambda *shape: g.weights(*shape).astype(dtype)
    y = g.Neg(LAYERS[layer](g, g.Abs(g.input("x", [2, 4, 7, 9], dtype))))
    path = g.save(tmp_path / "m.onnx", y)
    (wide,), plain = run_model(path, g.values, in_float64(path)), run_onnxruntime(path, g.values)
    assert wide[y].dtype == dtype
    np.testing.assert_allclose(wide[y], plain[y], atol=1e-2 if dtype == "float16" else 1e-5)


def test_weights_in_a_file_of_their_own_reach_the_second_opinion(tmp_path):
    g, notebook, path = Graph(), Notebook(), tmp_path / "m.onnx"
    y = g.Sigmoid(g.Sub(g.MatMul(g.input("x", [4, 50]), g.weights(50, 50)), 16.0))
    onnx.save(g.model(y), path, save_as_external_data=True, location="weights.bin")
    build(path, g.values, tmp_path / "out", notebook)
    assert notebook.verdict.reference.endswith("in float64")


def test_a_second_opinion_passes_no_wrong_artifact(tmp_path, monkeypatch):
    monkeypatch.setattr("tunery_compiler.kernels.cpu.dense.DenseTemplate.pack", lambda *a: 0 * a[1])
    g = Graph()
    y = g.Sigmoid(g.Sub(g.MatMul(g.input("x", [4, 64]), g.weights(64, 64)), 16.0))
    with pytest.raises(TuneryError, match="disagrees with onnxruntime"):
        build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out")
