"""Optional inputs and class labels, from the file to each runtime."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tunery
from tests.compiling import HOST, Notebook, packed
from tests.documents import example
from tests.graphs import Graph, run_onnxruntime
from tests.packing.test_bundle import finished, shell
from tests.tar_files import untar
from tunery.arrays import read_npz, write_npz
from tunery.errors import InputError
from tunery_common.runtimes import runtime_for
from tunery_compiler import apply_history_best, build, import_model
from tunery_compiler.tuning.records.local_stores import RecordFile
from tunery_formats.model_files import read_in_place

ML = {"domain": "ai.onnx.ml"}
ANIMALS = ["cat", "dög", "eel"]
DEFAULTS = {"gain": np.float32(2), "past": np.zeros((0, 3), np.float32), "shift": np.float32(1)}


def save(graph, path, outputs, ir_version=10):
    """`outputs` maps names to their types."""
    model = graph.model()
    model.graph.output.extend(map(helper.make_value_info, outputs, outputs.values()))
    model.ir_version = ir_version
    onnx.save(model, path)
    return path


def tensor(dtype):
    return helper.make_tensor_type_proto(dtype, None)


def maps(keys):
    scores = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    return helper.make_sequence_type_proto(helper.make_map_type_proto(keys, scores))


def with_defaults(g, *names):
    for name in names:
        shape = DEFAULTS[name].shape
        g.input(name, shape, declared=[size or "earlier" for size in shape])
        g.initializers.append(numpy_helper.from_array(DEFAULTS[name], name))


def built(path, folder, **options):
    model = import_model(path, threads=1, **options)
    verification = build(model, apply_history_best(model, RecordFile(folder / "r")), folder / "out")
    assert verification.status == "passed"
    return tunery.load(folder / "out")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """It has every kind of special input and output. `shift` stays a weight."""
    folder, g = tmp_path_factory.mktemp("classifier"), Graph()
    with_defaults(g, *DEFAULTS)
    x = g.input("x", [4, 3], declared=["rows", 3])
    scores = g.Add(g.Mul(g.Concat("past", x, axis=0), "gain"), "shift")
    names = g.Gather(np.array(ANIMALS, object), g.ArgMax(scores, axis=1))
    g.Cast(g.Reshape(names, [-1]), to=TensorProto.STRING, output="label")
    g.ZipMap(scores, classlabels_strings=ANIMALS, output="scores", **ML)
    g.RandomUniform(shape=[5], output="noise")
    outputs = {"label": tensor(TensorProto.STRING), "scores": maps(TensorProto.STRING)}
    path = save(g, folder / "m.onnx", outputs | {"noise": tensor(TensorProto.FLOAT)})
    write_npz(folder / "x.npz", {name: g.values[name] for name in ("gain", "x")})
    options = {"shapes": {"past": ["?", 3]}, "open": True, "sample_inputs": folder / "x.npz"}
    source, notebook = import_model(path, **options).source, Notebook()
    packed(source, folder / "out", notebook, runtime=runtime_for(HOST.named, Path()))
    assert notebook.verdict.status == "passed"
    return path, folder / "out", g.values["x"]


def assert_classifies(outputs, path, inputs):
    expected = run_onnxruntime(path, inputs)
    assert outputs["label"].tolist() == expected["label"].tolist()
    rows = [[row[name] for name in ANIMALS] for row in expected["scores"]]
    np.testing.assert_allclose(outputs["scores"], rows, atol=1e-6)


def test_an_upload_shows_what_can_become_an_input_and_what_the_labels_become(classifier):
    contents = read_in_place(classifier[0], None)
    assert [spec.name for spec in contents.inputs] == ["x"]
    assert [spec.name for spec in contents.optional_inputs] == list(DEFAULTS)
    kinds = [spec.describe() for spec in contents.outputs[:2]]
    assert kinds == ["string of any shape", "float32[?, 3]"]


def test_load_fills_in_defaults_and_gives_strings(classifier):
    path, artifact, x = classifier
    model = tunery.load(artifact)
    optional = [(spec.name, spec.optional) for spec in model.inputs]
    assert optional == [("x", False), ("gain", True), ("past", True)]
    assert model.labels == {"label": ANIMALS, "scores": ANIMALS}
    for more in ({}, {"gain": np.array(-3, np.float32)}, {"past": x[:2]}):
        assert_classifies(model.run({"x": x, **more}), path, {"x": x, **more})
    for inputs in ({"gain": np.float32(1)}, {"x": x, "shift": np.float32(1)}):
        with pytest.raises(InputError, match="of which 'gain', 'past' may be left out"):
            model.run(inputs)


def test_the_race_takes_such_a_model(classifier):
    manifest = tunery.documents.manifest.Manifest
    speed = manifest.model_validate_json((classifier[1] / "manifest.json").read_bytes()).speed
    assert speed.speedup, speed.not_compared


def test_the_bundles_python_does_as_load_does(classifier, tmp_path):
    path, artifact, x = classifier
    folder = untar(artifact / "bundle.tar.gz", tmp_path)
    write_npz(folder / "x.npz", {"x": x})
    done = finished(
        [sys.executable, "run.py", "--seed=9", "--inputs=x.npz", "--outputs=y.npz"], folder
    )
    assert done.returncode == 0, done.stderr
    assert_classifies(outputs := read_npz(folder / "y.npz"), path, {"x": x})
    assert (outputs["noise"] == tunery.load(artifact, seed=9).run({"x": x})["noise"]).all()


def test_the_bundles_cpp_does_so_with_indices(classifier, tmp_path):
    path, artifact, x = classifier
    folder = untar(artifact / "bundle.tar.gz", tmp_path)
    shell(example("bundle.md#from-c").splitlines()[1].replace("-O2", ""), folder, **os.environ)
    np.save(folder / "x.npy", x)

    def run(*arguments):
        done = finished(["./run_model", *arguments], folder)
        assert done.returncode == 0, done.stderr
        label, scores, noise = (np.load(folder / f"output{n}.npy") for n in range(3))
        return {"label": np.array(ANIMALS)[label], "scores": scores, "noise": noise}

    assert_classifies(first := run(".", "x.npy"), path, {"x": x})
    assert_classifies(second := run(".", "x.npy", "-", "x.npy"), path, {"x": x, "past": x})
    assert (first["noise"] != second["noise"]).all()
    seeded = tunery.load(artifact, seed=9).run({"x": x})["noise"]
    assert (run("--seed", "9", ".", "x.npy")["noise"] == seeded).all()


def test_a_file_from_before_defaults_can_have_one_too(tmp_path):
    g = Graph(opset=8)
    with_defaults(g, "gain", "shift")
    y = g.Add(g.Mul(g.input("x", [3]), "gain"), "shift")
    path, x = save(g, tmp_path / "m.onnx", {y: tensor(TensorProto.FLOAT)}, 3), g.values["x"]
    assert [spec.name for spec in import_model(path).source.inputs] == ["x"]
    model = built(path, tmp_path, shapes={"gain": []})
    np.testing.assert_allclose(model.run({"x": x})[y], 2 * x + 1, atol=1e-6)
    np.testing.assert_allclose(model.run({"x": x, "gain": np.float32(0)})[y], 1)


def test_sample_outputs_have_a_classifiers_strings(tmp_path):
    g = Graph()
    weights = np.eye(3).ravel().tolist()
    attributes = {"coefficients": weights, "intercepts": [0.0] * 3, "classlabels_strings": ANIMALS}
    label, scores = g.LinearClassifier(g.input("x", [6, 3]), outputs=2, **attributes, **ML)
    g.Identity(label, output="label")
    g.ZipMap(scores, classlabels_int64s=[7, 8, 9], output="scores", **ML)
    outputs = {"label": tensor(TensorProto.STRING), "scores": maps(TensorProto.INT64)}
    path, x = save(g, tmp_path / "m.onnx", outputs), g.values["x"]
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    write_npz(tmp_path / "x.npz", g.values)
    write_npz(tmp_path / "y.npz", {"label": np.array(ANIMALS)[x.argmax(1)], "scores": x})
    assert built(path, tmp_path, **samples).labels == {"label": ANIMALS, "scores": [7, 8, 9]}
    write_npz(tmp_path / "y.npz", {"label": np.array(["fox"] * 6), "scores": x})
    with pytest.raises(InputError, match=r"none of the model's labels \('fox'"):
        import_model(path, **samples)


@pytest.mark.parametrize(
    ("words", "dtype", "make"),
    [
        (
            "Cast on strings",
            1,
            lambda g, n: g.Cast(g.Gather(np.array(["1", "5"], object), n), to=1),
        ),
        ("not a classifier's labels", 8, lambda g, n: g.Cast(n, to=8)),
    ],
)
def test_other_strings_are_refused(words, dtype, make, tmp_path):
    g = Graph()
    y = make(g, g.input("n", [2], "int64", values=[0, 1]))
    g.Binarizer("n", **ML)
    with pytest.raises(InputError, match=words):
        import_model(save(g, tmp_path / "m.onnx", {y: tensor(dtype)}))
