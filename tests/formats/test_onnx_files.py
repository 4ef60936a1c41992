import pickle
import random

import numpy as np
import onnx
import pytest

from tests.graphs import Graph, small_cnn
from tunery.errors import InputError
from tunery_formats.onnx_files import read_onnx
from tunery_formats.uploads import MAIN_FILE, Upload, inspect_arrays, inspect_model


def uploads(*paths):
    return [Upload(name=path.name, path=path) for path in paths]


def test_the_signature_keeps_open_dimensions_and_leaves_out_weights(tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 3, 4], declared=["batch", -1, 4])
    graph.input("w0", [4])
    path = graph.save(tmp_path / "m.onnx", graph.Add(x, graph.weights(4), output="y"))
    contents = inspect_model(uploads(path))
    assert [spec.describe() for spec in contents.inputs] == ["float32[batch, ?, 4]"]
    assert [spec.name for spec in contents.outputs] == ["y"]


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    whole = path.read_bytes()
    ends = [*range(1, 8), *range(len(whole) - 8, len(whole))]
    for length in ends + random.Random(0).sample(range(1, len(whole)), 100):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut off"):
            read_onnx(uploads(path))


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "raw file"),
        (pickle.dumps({}), "pickle"),
        (b"hello", "not an ONNX model"),
    ],
)
def test_what_is_no_model_is_told_what_it_is(content, hint, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=hint):
        read_onnx(uploads(tmp_path / "m.onnx"))


@pytest.fixture
def split(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.onnx.data")
    return path, tmp_path / "m.onnx.data"


def test_external_data_comes_in_any_order(split):
    model, data = split
    for order in ([model, data], [data, model]):
        assert read_onnx(uploads(*order)).files == {MAIN_FILE: model, "m.onnx.data": data}


def test_external_data_must_be_there_and_whole(split):
    model, data = split
    with pytest.raises(InputError, match="Send that file with it"):
        read_onnx(uploads(model))
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut off"):
        read_onnx(uploads(model, data))


@pytest.mark.parametrize("location", ["../m.onnx.data", "{folder}/m.onnx.data", ""])
def test_external_data_stays_inside_the_models_folder(split, location):
    path, data = split
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(folder=path.parent)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="no place inside"):
        read_onnx(uploads(path, data))


def test_a_graph_with_a_loose_end_is_incomplete(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Add(graph.input("x", [1]), "nowhere"))
    with pytest.raises(InputError, match="nothing in it produces 'nowhere'"):
        read_onnx(uploads(path))


def test_samples_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="plain arrays"):
        inspect_arrays(uploads(tmp_path / "x.npz"))
