"""Recurrent layers and TopK, against ONNX Runtime."""

import numpy as np
import onnx.reference
import pytest

import tunery
from tests.compiling import build, check_graph, operators
from tests.graphs import Graph
from tunery_compiler.kernels.routines.recurrence import GATES


def recurrent(graph, cell, units, steps=5, batch=3, given=(), weights_vary=False, **attributes):
    ways, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[cell] * units
    swap = -1 if attributes.get("layout") else 1
    name = f"{cell}{len(graph.nodes)}"
    state = (*(ways, batch)[::swap], units)

    def weights(role, *shape):
        drawn = graph.weights(*shape) * 3
        return graph.input(name + role, shape, values=drawn) if weights_vary else drawn

    lengths = graph.random.integers(1, steps + 1, batch)
    optional = {
        "bias": lambda: weights("bias", ways, 2 * gates),
        "lengths": lambda: graph.input(name + "lengths", [batch], "int32", values=lengths),
        "hidden": lambda: graph.input(name + "hidden", state),
        "cells": lambda: graph.input(name + "cells", state),
        "peepholes": lambda: weights("peepholes", ways, 3 * units),
    }
    roles = list(optional)[: 5 if cell == "LSTM" else 3]
    return getattr(graph, cell)(
        graph.input(name + "x", (*(steps, batch)[::swap], 7)),
        weights("w", ways, gates, 7),
        weights("r", ways, gates, units),
        *(optional[role]() if role in given else "" for role in roles),
        outputs=3 if cell == "LSTM" else 2,
        hidden_size=units,
        **attributes,
    )


EVERYTHING = ("bias", "lengths", "hidden", "cells", "peepholes")


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
)
def test_a_recurrent_layer_in_each_direction_with_and_without_its_inputs(
    cell, attributes, tmp_path
):
    graph = Graph()
    forms = [
        {"units": 16, "batch": 1, "steps": 1},
        {"units": 5, "direction": "reverse", "given": EVERYTHING, "clip": 0.9},
        {"units": 83, "batch": 15, "direction": "bidirectional", "given": EVERYTHING},
    ]
    outputs = [name for form in forms for name in recurrent(graph, cell, **form, **attributes)]
    calls = check_graph(graph, outputs, tmp_path, threads=2)
    assert operators(calls).count("dense") == len(forms)


def test_weights_may_be_inputs_and_activations_may_be_chosen(tmp_path):
    graph = Graph()
    outputs = recurrent(graph, "LSTM", 5, given=EVERYTHING, weights_vary=True)
    outputs += recurrent(graph, "RNN", 4, direction="bidirectional", activations=["Relu"] * 2)
    outputs += recurrent(graph, "LSTM", 4, activations=["Tanh", "Relu", "Sigmoid"])
    check_graph(graph, outputs, tmp_path)


def test_the_batch_may_come_first(tmp_path):
    graph = Graph()
    outputs = recurrent(graph, "GRU", 5, given=["bias", "hidden"], steps=4, batch=1, layout=1)
    path = graph.save(tmp_path / "m.onnx", *outputs)
    # ONNX Runtime lacks this layout.
    expected = onnx.reference.ReferenceEvaluator(str(path)).run(None, graph.values)
    samples = {"sample_inputs": tmp_path / "in.npz", "sample_outputs": tmp_path / "out.npz"}
    np.savez(samples["sample_inputs"], **graph.values)
    np.savez(samples["sample_outputs"], **dict(zip(outputs, expected, strict=True)))
    results = tunery.load(build(path, graph.values, tmp_path / "out", **samples)).run(graph.values)
    np.testing.assert_allclose(results[outputs[0]], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("LSTM", {"input_forget": 1, "clip": 0.8}),
        ("LSTM", {"activations": ["Softsign", "Tanh", "Softplus"], "direction": "reverse"}),
        ("LSTM", {"direction": "bidirectional", "activations": ["Tanh"] * 3 + ["Relu"] * 3}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.7]}),
        ("GRU", {"activations": ["Sigmoid", "Softsign"], "linear_before_reset": 1}),
        (
            "RNN",
            {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.4]},
        ),
    ],
)
def test_forms_that_the_routine_lacks_run_as_a_loop(cell, attributes, tmp_path):
    graph = Graph()
    outputs = recurrent(graph, cell, 4, given=EVERYTHING, **attributes)
    assert "recurrence" not in operators(check_graph(graph, outputs, tmp_path))


@pytest.mark.parametrize("activation", ["Tanh", "Softsign"])
def test_lengths_may_be_zero_but_not_out_of_range(activation, tmp_path):
    graph = Graph()
    outputs = recurrent(graph, "GRU", 4, given=EVERYTHING, activations=["Sigmoid", activation])
    graph.values["GRU0lengths"][0] = 0
    check_graph(graph, outputs, tmp_path)
    for length in (-1, 6):
        graph.values["GRU0lengths"][0] = length
        with pytest.raises(tunery.InputError, match="length is outside the range 0 to 5"):
            tunery.load(tmp_path / "out").run(graph.values)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k_keeps_the_order_of_equal_elements(dtype, tmp_path):
    graph = Graph()
    shape = (3, 37, 8)
    x = graph.input("x", shape, dtype, values=graph.random.integers(-5, 5, shape))
    outputs = [
        name
        for axis, count, largest in [(1, 1, 1), (1, 10, 0), (1, 37, 1), (-1, 8, 0), (0, 2, 1)]
        for name in graph.TopK(x, [count], axis=axis, largest=largest, outputs=2)
    ]
    check_graph(graph, outputs, tmp_path, threads=2)
