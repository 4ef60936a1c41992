"""External data is checked, stored and read alike, wherever a model names it."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import Message

import tunery
from tests.commands import tunery_command
from tests.compiling import build
from tests.external_data import VALUES, adding_model, external_tensor
from tests.graphs import Graph
from tests.uploads import read
from tunery.errors import InputError

ZEROS = {"x": np.zeros(4, np.float32)}


def places(kind=onnx.ModelProto.DESCRIPTOR, path=()):
    """Each chain of fields that leads from a model to a tensor, with no field in it twice."""
    if kind is onnx.TensorProto.DESCRIPTOR:
        yield [field.name for field in path]
    for field in kind.fields:
        if field.message_type and field not in path:
            yield from places(field.message_type, (*path, field))


def test_external_data_is_found_wherever_a_tensor_can_be(tmp_path):
    graph, path, data = Graph(), tmp_path / "m.onnx", tmp_path / "kept.bin"
    plain = graph.model(graph.Relu(graph.input("x", [4]))).SerializeToString()
    VALUES.tofile(data)

    def save(place, location):
        inner = model = onnx.ModelProto.FromString(plain)
        for name in place:
            inner = getattr(inner, name)
            inner = inner if isinstance(inner, Message) else inner.add()
        inner.CopyFrom(external_tensor(location))
        inner.doc_string = "Large enough to be skimmed. " * 200
        path.write_bytes(model.SerializeToString())

    assert ["functions", "attribute_proto", "t"] in places()
    for place in places():
        save(place, "kept.bin")
        assert read(path, data).files.get("kept.bin") == data, place
        for outside in (data, "../kept.bin"):
            save(place, outside)
            with pytest.raises(InputError, match="no place inside"):
                read(path, data)


def test_a_path_outside_the_upload_is_an_invalid_model(tmp_path):
    VALUES.tofile(tmp_path / "private")
    path, out = adding_model(tmp_path / "m.onnx", tmp_path / "private"), tmp_path / "out"
    done = tunery_command(tmp_path / "home", "compile", path, "-o", out, "--trials=0")
    assert done.returncode == 2 and "no place inside" in done.stderr and not out.exists()


@pytest.mark.parametrize("place", ["default", "body"])
def test_a_functions_constants_are_read_from_beside_the_model(tmp_path, monkeypatch, place):
    (folder := tmp_path / "model").mkdir()
    VALUES.tofile(folder / "kept.bin")
    (-VALUES).tofile(tmp_path / "kept.bin")
    monkeypatch.chdir(tmp_path)
    artifact = build(adding_model(folder / "m.onnx", "kept.bin", place), ZEROS, tmp_path / "out")
    assert tunery.load(artifact).run(ZEROS)["y"].tolist() == VALUES.tolist()


def test_a_graph_in_a_default_attribute_counts_towards_the_limit(tmp_path):
    model = onnx.load(
        path := adding_model(tmp_path / "m.onnx", "kept.bin"), load_external_data=False
    )
    default = model.functions[0].attribute_proto.add(name="branch")
    default.g.node.extend([onnx.NodeProto(op_type="Relu")] * 20)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="22 nodes"):
        read(path, graph_nodes=10)
