import pickle
import random

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import build
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tests.uploads import read, uploads, zipped
from tunery.errors import InputError
from tunery_common.limits import Limits
from tunery_formats.uploads import MAIN_FILE, inspect_arrays, inspect_model


def test_the_signature_keeps_open_dimensions_and_leaves_out_weights(tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 3, 4], declared=["batch", -1, 4])
    graph.input("w0", [4])
    path = graph.save(tmp_path / "m.onnx", graph.Add(x, graph.weights(4), output="y"))
    contents = inspect_model(uploads(path), tmp_path, Limits())
    assert [spec.describe() for spec in contents.inputs] == ["float32[batch, ?, 4]"]
    assert [spec.name for spec in contents.outputs] == ["y"]


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    whole = path.read_bytes()
    ends = [*range(1, 8), *range(len(whole) - 8, len(whole))]
    for length in ends + random.Random(0).sample(range(1, len(whole)), 100):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut off"):
            read(path)


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "raw file"),
        (pickle.dumps({}), "pickle"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "torch.onnx.export"),
        (zipped({"archive/data.pkl": b"", "archive/data/0": b""}), "torch.onnx.export"),
        (zipped({"m/saved_model.pb": b"", "m/variables/v.index": b""}), "tf2onnx"),
        (b"\x08\x01\x12\x90\x03\x0a\x40\x12\x3e", "tf2onnx"),
        (b"\x0a\x30\x0a\x05input\x12\x0bPlaceholder", "tf2onnx"),
        (b"\x89HDF\r\n\x1a\n", "tf2onnx"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"hello", "not an ONNX model"),
    ],
)
def test_what_is_no_model_is_told_what_it_is(content, hint, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=hint):
        read(tmp_path / "m.onnx")


@pytest.fixture
def split(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.onnx.data")
    return path, tmp_path / "m.onnx.data"


def test_external_data_comes_in_any_order(split):
    model, data = split
    for order in ([model, data], [data, model]):
        assert read(*order).files == {MAIN_FILE: model, "m.onnx.data": data}


def test_external_data_must_be_there_and_whole(split):
    model, data = split
    with pytest.raises(InputError, match="Send that file with it"):
        read(model)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut off"):
        read(model, data)
    data.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="git lfs pull"):
        read(model, data)


def test_external_data_is_found_in_another_letter_case(split):
    model, data = split
    renamed = data.rename(data.with_name("M.ONNX.Data"))
    assert read(model, renamed).files["m.onnx.data"] == renamed


def test_external_data_may_lie_past_2_gb(tmp_path):
    graph = Graph()
    y = graph.MatMul(graph.input("x", [2, 30]), graph.weights(30, 20))
    small = graph.save(tmp_path / "small.onnx", y)
    model = onnx.load(small)
    (weights,) = model.graph.initializer
    with (tmp_path / "weights").open("wb") as file:
        file.seek(5 * 2**30)  # The hole takes no room.
        onnx.external_data_helper.set_external_data(weights, "weights", file.tell(), 30 * 20 * 4)
        file.write(weights.raw_data)
    weights.ClearField("raw_data")
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())

    assert "weights" in inspect_model(uploads(path, tmp_path / "weights"), tmp_path, Limits()).files
    outputs = tunery.load(build(path, graph.values, tmp_path / "out")).run(graph.values)
    assert_matches_onnxruntime(outputs, small, graph.values)


@pytest.mark.parametrize("location", ["../m.onnx.data", "{folder}/m.onnx.data", ""])
def test_external_data_stays_inside_the_models_folder(split, location):
    path, data = split
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(folder=path.parent)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="no place inside"):
        read(path, data)


def test_a_graph_with_a_loose_end_is_incomplete(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Add(graph.input("x", [1]), "nowhere"))
    with pytest.raises(InputError, match="nothing in it produces 'nowhere'"):
        read(path)


def test_samples_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="plain arrays"):
        inspect_arrays(uploads(tmp_path / "x.npz"), Limits())
