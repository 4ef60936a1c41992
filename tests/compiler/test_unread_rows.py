"""Rows that nothing reads are not computed, and those that are read stay right."""

import random

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, open_source, source_of
from tests.graphs import Graph, assert_matches_onnxruntime
from tunery.errors import InputError
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.importing import import_source
from tunery_compiler.workloads import Attention, Dense

TOKENS, WIDTH, END = 12, 16, np.iinfo(np.int64).max


def encoder_layer(g, x, mask):
    def heads(*order):
        projected = g.Add(g.MatMul(x, g.weights(WIDTH, WIDTH)), g.weights(WIDTH))
        return g.Transpose(g.Reshape(projected, [0, 0, 2, WIDTH // 2]), perm=order)

    scores = g.Add(g.Div(g.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), 3.0), mask)
    y = g.Transpose(g.MatMul(g.Softmax(scores), heads(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    y = g.Add(g.MatMul(g.Reshape(y, [0, 0, WIDTH]), g.weights(WIDTH, WIDTH)), x)
    centred = g.Sub(y, g.ReduceMean(y, axes=[-1]))
    y = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5)))
    hidden = g.Relu(g.MatMul(y, g.weights(WIDTH, 32)))
    return g.LayerNormalization(g.Add(g.MatMul(hidden, g.weights(32, WIDTH)), y), g.weights(WIDTH))


def encoder(tokens=TOKENS):
    g = Graph()
    x = g.input("x", [2, TOKENS, WIDTH], declared=[2, tokens, WIDTH])
    mask = g.input("mask", [2, 1, TOKENS, TOKENS], declared=[2, 1, tokens, tokens])
    return g, encoder_layer(g, x, mask)


def compiled(g, folder, *outputs, source=source_of):
    path = g.save(folder / "model.onnx", *outputs)
    model = import_source(source(path, g.values), HOST)
    loaded = tunery.load(write_artifact(model.program, model.defaults, folder / "out").folder)
    assert_matches_onnxruntime(loaded.run(g.values), path, g.values)
    return model, loaded


def products_of(model, rows):
    layers = (task for task in model.tasks if isinstance(task.workload, Dense))
    return sum(task.calls for task in layers if task.workload.rows == rows)


@pytest.mark.parametrize(
    ("pick", "count"),
    [
        (lambda g, x: g.Gather(x, 0, axis=1), 1),
        (lambda g, x: g.Gather(x, [[-1, 3], [3, 0]], axis=-2), 4),
        (lambda g, x: g.Slice(x, [1], [END], [1], [4]), 3),
    ],
    ids=["first", "listed", "sliced"],
)
def test_only_keys_and_values_are_computed_for_all_tokens(tmp_path, pick, count):
    g, hidden = encoder()

    model, _ = compiled(g, tmp_path, pick(g, hidden))

    assert (products_of(model, 2 * TOKENS), products_of(model, 2 * count)) == (2, 4)
    attention = (t.workload for t in model.tasks if isinstance(t.workload, Attention))
    assert [(work.queries, work.keys) for work in attention] == [(count, TOKENS)]


def test_the_last_of_any_number_of_tokens(tmp_path):
    g, hidden = encoder("tokens")

    model, loaded = compiled(g, tmp_path, g.Gather(hidden, -1, axis=1), source=open_source)

    assert products_of(model, 2) == 4
    for n in (1, 5):
        few = {"x": g.values["x"][:, :n], "mask": g.values["mask"][..., :n, :n]}
        assert_matches_onnxruntime(loaded.run(few), model.source.model, few)


def test_a_token_that_a_short_input_lacks_is_still_refused(tmp_path):
    g, hidden = encoder("tokens")
    _, loaded = compiled(g, tmp_path, g.Gather(hidden, 3, axis=1), source=open_source)

    with pytest.raises(InputError, match="outside the range"):
        loaded.run({"x": g.values["x"][:, :3], "mask": g.values["mask"][..., :3, :3]})


@pytest.mark.parametrize("other", [lambda g, x: x, lambda g, x: g.Gather(x, 1, axis=1)])
def test_nothing_is_skipped_if_another_reader_wants_other_rows(tmp_path, other):
    g, hidden = encoder()

    model, _ = compiled(g, tmp_path, g.Gather(hidden, 0, axis=1), other(g, hidden))

    assert products_of(model, 2 * TOKENS) == 6


STEPS = [
    lambda g, x: g.MatMul(x, g.weights(4, 4)),
    lambda g, x: g.MatMul(g.weights(4, 4), x),
    lambda g, x: g.MatMul(x, x),
    lambda g, x: g.Add(x, g.weights(4, 1, 4)),
    lambda g, x: g.Mul(x, g.Transpose(x, perm=[1, 0, 2])),
    lambda g, x: g.Transpose(x, perm=[2, 0, 1]),
    lambda g, x: g.Softmax(x, axis=1),
    lambda g, x: g.Sub(x, g.ReduceMean(x, axes=[1])),
    lambda g, x: g.LayerNormalization(x, g.weights(4, 4), axis=1),
    lambda g, x: g.Reshape(g.Tanh(g.Reshape(x, [4, 2, 8])), [4, 4, 4]),
    lambda g, x: g.Where(g.Greater(x, 0.0), x, g.weights(4)),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_nodes_before_a_selection_give_the_same_rows(tmp_path, seed):
    draw, g, outputs = random.Random(seed), Graph(seed=seed), []
    for axis in (0, 1, 2, 1, 1):
        x = g.input(f"x{len(outputs)}", [4, 4, 4])
        for step in [draw.choice(STEPS), STEPS[0], *draw.choices(STEPS, k=2)]:
            x = step(g, x)
        outputs.append(g.Gather(x, draw.choice([1, [3, 0]]), axis=axis))

    compiled(g, tmp_path, *outputs)


def test_a_quantised_product_of_few_rows_still_multiplies_bytes(tmp_path):
    g = Graph()
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", [2, TOKENS, WIDTH]), 0.03), 0.03)
    weights = g.DequantizeLinear(g.random.integers(-50, 50, (WIDTH, 8), np.int8), 0.01)

    model, _ = compiled(g, tmp_path, g.Gather(g.MatMul(x, weights), 0, axis=1), g.Neg(x))

    assert [(t.workload.rows, t.workload.is_integer_product) for t in model.tasks] == [(2, True)]
