"""Models that are refused, before any tuning and with the cause."""

import numpy as np
import onnx
import pytest

from tests.compiling import Notebook, build
from tests.graphs import Graph
from tunery.errors import InputError

UNIGRAMS = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
UNIGRAMS |= {"ngram_counts": [0], "ngram_indexes": [0], "pool_int64s": [1]}


def refusal(graph, outputs, tmp_path, **samples):
    notebook = Notebook()
    path = graph.save(tmp_path / "m.onnx", *outputs)
    with pytest.raises(InputError) as caught:
        build(path, graph.values, tmp_path / "out", notebook, trials=5, **samples)
    assert notebook.stages == ["importing"]
    return caught.value


def test_every_unsupported_operator_is_named_with_its_nodes(tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 2])
    outputs = [
        graph.Sparkle(x, name="first", domain="com.example"),
        graph.Sparkle(graph.Relu(x), name="second", domain="com.example"),
        graph.Cast(graph.Cast(x, to=onnx.TensorProto.BFLOAT16, name="narrow"), to=7, name="wide"),
        graph.Relu(x, name="lookalike", domain="com.example"),
        graph.TfIdfVectorizer(graph.Cast(x, to=7), name="grams", **UNIGRAMS),
    ]
    error = refusal(graph, outputs, tmp_path)
    assert error.code == "unsupported_operator"
    for part in (
        "com.example.Sparkle ('first', 'second')",
        "Cast on bfloat16 ('narrow', 'wide')",
        "com.example.Relu ('lookalike')",
        "TfIdfVectorizer ('grams')",
    ):
        assert part in error.message


def test_an_unsupported_form_of_an_operator_names_its_node(tmp_path):
    graph = Graph()
    sizes = graph.Unique(graph.input("sizes", [2], "int64", values=[1, 4]))
    y = graph.Reshape(graph.input("x", [4]), sizes, name="fold")
    np.savez(tmp_path / "x.npz", **graph.values)
    error = refusal(graph, [y], tmp_path, sample_inputs=tmp_path / "x.npz")
    assert error.code == "unsupported_operator"
    assert "Reshape with a list of settings whose length depends on data ('fold')" in error.message


@pytest.mark.parametrize("operator", ["MatMul", "Add"])
def test_shapes_that_do_not_fit_the_graph_name_the_node(operator, tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 5], declared=["rows", "depth"])
    y = getattr(graph, operator)(x, graph.weights(4, 3), name="layer")
    error = refusal(graph, [y], tmp_path)
    assert (error.code, "'layer' cannot take float[2,5]" in error.message) == (
        "invalid_model",
        True,
    )


def test_an_ancient_opset(tmp_path):
    graph = Graph(opset=6)
    assert (
        refusal(graph, [graph.Add(graph.input("x", [2]), 1.0)], tmp_path).code
        == "unsupported_opset"
    )


def test_a_cycle(tmp_path):
    graph = Graph()
    y = graph.Relu(graph.Add(graph.input("x", [2]), "y"), output="y")
    assert refusal(graph, [y], tmp_path).code == "invalid_model"


def test_a_sparse_tensor_is_named(tmp_path):
    graph = Graph()
    model = graph.model(graph.Add(graph.input("x", [12]), "w", name="shift"))
    parts = (
        onnx.numpy_helper.from_array(np.ones(1, "f4"), "w"),
        onnx.numpy_helper.from_array(np.array([2])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [12]))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"Add on a sparse tensor \('shift'\)"):
        build(tmp_path / "m.onnx", graph.values, tmp_path / "out")
