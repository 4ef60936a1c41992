"""`tunery.InferenceSession`, beside ONNX Runtime's own."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import tunery
from tests.compiling import HOST, Notebook, packed, source_of
from tests.graphs import Graph
from tunery_common.host_cpu import allowed_cores
from tunery_common.runtimes import runtime_for
from tunery_compiler import import_model

CLASSES = {"strings": ["cat", "dög", "eel"], "int64s": [7, -1, 3]}
ALPHABET = 'a\nb\r\n"\\\0é😀'


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Ours and theirs, for a model with every kind of input and output."""
    folder, g = tmp_path_factory.mktemp("session"), Graph()
    x = g.input("x", [4, 3], declared=["rows", 3])
    shift, gain = g.input("shift😀", [], "int64", values=2), g.input("gain", [])
    g.initializers.append(numpy_helper.from_array(np.float32(2), gain))
    y = g.Add(g.Mul(x, gain), g.Cast(shift, to=TensorProto.FLOAT), output="y")
    names = g.Gather(np.array(CLASSES["strings"], object), g.ArgMax(y, axis=1, keepdims=0))
    g.Cast(names, to=TensorProto.STRING, output="label")
    for kind, labels in CLASSES.items():
        g.ZipMap(y, output=kind, domain="ai.onnx.ml", **{f"classlabels_{kind}": labels})
    model = g.model()
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.output.extend(
        [
            helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 3]),
            helper.make_tensor_value_info("label", TensorProto.STRING, ["rows"]),
            *(
                helper.make_value_info(
                    kind, helper.make_sequence_type_proto(helper.make_map_type_proto(keys, score))
                )
                for kind, keys in zip(CLASSES, (TensorProto.STRING, TensorProto.INT64), strict=True)
            ),
        ]
    )
    helper.set_model_props(model, {"character": ALPHABET})
    onnx.save(model, folder / "m.onnx")
    source = import_model(folder / "m.onnx", shapes={"gain": []}).source
    packed(source, folder / "out", Notebook(), runtime=runtime_for(HOST.named, Path()))
    options = {"sess_options": onnxruntime.SessionOptions(), "providers": ["CPUExecutionProvider"]}
    return (
        tunery.InferenceSession(folder / "out/bundle.tar.gz", **options),
        onnxruntime.InferenceSession(folder / "m.onnx", **options),
    )


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_it_describes_the_model_as_onnx_runtime_does(sessions, getter):
    ours, theirs = ([(a.name, a.type, a.shape) for a in getattr(s, getter)()] for s in sessions)
    assert ours == theirs != []


def test_it_has_the_models_metadata_and_provider(sessions):
    ours, theirs = sessions
    ours.get_modelmeta().custom_metadata_map.clear()
    assert ours.get_modelmeta().custom_metadata_map == {"character": ALPHABET}
    assert ours.get_providers() == theirs.get_providers()


@pytest.mark.parametrize("names", [None, [], ["int64s", "y"], ("label",)])
@pytest.mark.parametrize(
    "feed",
    [
        {"x": np.eye(3, dtype=np.float32), "shift😀": np.array(1)},
        {"x": [[1, 2.5, 3], [6, 5, 4]], "shift😀": np.array(1), "gain": np.array(-1, np.float32)},
    ],
)
def test_it_gives_the_same_results_in_the_same_forms(sessions, names, feed):
    for ours, theirs in zip(*(each.run(names, feed) for each in sessions), strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (["z"], {}, "no output 'z'. Its outputs are 'y', 'label'"),
        (None, {"x": np.ones((1, 3))}, r"must be float32\[rows, 3\], but it is float64"),
        (None, {"x": np.array([["a"] * 3])}, "but it is str"),
        (None, {"x": [[1], [1, 2]]}, "'x' is no array"),
        (None, {"extra": 1}, "but it got 'x', 'shift😀', 'extra'"),
        (None, {"shift😀": 1.5}, "'shift😀' must be int64"),
        (None, {"shift😀": [1]}, r"'shift😀' must be int64\[\], but it is int64\[1\]"),
    ],
)
def test_a_wrong_call_names_its_cause(sessions, names, feed, words):
    with pytest.raises(tunery.InputError, match=words) as refusal:
        sessions[0].run(names, {"x": [[1, 2, 3]], "shift😀": 1} | feed)
    assert isinstance(refusal.value, ValueError)


def test_it_takes_a_folder_a_bundle_or_its_bytes_and_the_options_threads(looping):
    _, inputs, artifacts = looping
    bundle, options = artifacts[2] / "bundle.tar.gz", onnxruntime.SessionOptions()
    expected = tunery.load(bundle).run(inputs)["y"]
    for source, threads in [(artifacts[2], 0), (str(bundle), 1), (bundle.read_bytes(), 2)]:
        options.intra_op_num_threads = threads
        session = tunery.InferenceSession(source, options)
        assert session._model.threads == min(threads or 2, allowed_cores())
        assert np.array_equal(session.run(None, inputs), [expected])


def test_a_size_in_which_the_sets_of_shapes_differ_is_open(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Neg(g.input("x", [2, 3], declared=["n", 3])))
    sets = [source_of(path, {"x": np.ones((n, 3), np.float32)}).inputs for n in (2, 5)]
    source = replace(source_of(path, g.values), shape_sets=sets)
    session = tunery.InferenceSession(packed(source, tmp_path / "out", Notebook()))
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [None, 3]


def repacked(bundle, change):
    stream = io.BytesIO()
    with tarfile.open(bundle) as old, tarfile.open(fileobj=stream, mode="w") as new:
        for member in old:
            member.name, content = change(member.name, old.extractfile(member).read())
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def test_what_is_no_whole_bundle_is_refused_by_its_own_name(looping, tmp_path):
    path, inputs, artifacts = looping
    bundle, file = artifacts[1] / "bundle.tar.gz", tmp_path / "my model.tar.gz"

    def spoilt(name, content):
        return name, content[:-1] if name == "model.params" else content

    for content, words in [
        (path.read_bytes(), "is no whole bundle. Give the folder"),
        (b"", "is no whole bundle"),
        (bundle.read_bytes()[:50_000], "is no whole bundle"),
        (repacked(bundle, spoilt), "/model.params does not match its digest"),
        (
            repacked(bundle, lambda name, data: (f"../{name}", data)),
            "/manifest.json cannot be read",
        ),
    ]:
        file.write_bytes(content)
        with pytest.raises(tunery.InputError, match=f"my model.tar.gz ?{words}"):
            tunery.InferenceSession(file)
    with pytest.raises(tunery.InputError, match=r"missing\.tar\.gz does not exist"):
        tunery.InferenceSession(tmp_path / "missing.tar.gz")

    file.write_bytes(repacked(bundle, lambda name, data: (f"./{name}", data)))
    assert tunery.InferenceSession(file).run(None, inputs)[0].shape == (96, 128)
