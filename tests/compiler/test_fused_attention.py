"""The attention and embedding operators that ONNX Runtime's transformer optimiser writes."""

import numpy as np
import pytest

import tunery
from tests.compiling import open_source
from tests.fused import MICROSOFT, check, saved
from tests.graphs import Graph
from tunery.errors import InputError
from tunery_compiler.frontend.loading import load_graph

HEADS = {"num_heads": 2, **MICROSOFT}
WIDTH = 16


def attention(graph, x, *inputs, **attributes):
    weights = graph.weights(WIDTH, 3 * WIDTH) * 2, graph.weights(3 * WIDTH)
    return graph.Attention(x, *weights, *inputs, **HEADS, **attributes)


def test_an_optimised_bert_reaches_the_kernels_of_a_plain_one_at_open_sizes(tmp_path):
    def texts(batch, length):
        lengths = np.linspace(length, 1, batch).astype(int)[:, None]
        ids = np.random.default_rng(length).integers(0, 20, (batch, length), np.int32)
        return {"ids": ids, "types": ids % 2, "mask": np.int32(np.arange(length) < lengths)}

    graph = Graph(opset=11)
    ids, types, mask = (
        graph.input(name, [2, 6], "int32", ["batch", "length"], values)
        for name, values in texts(2, 6).items()
    )
    tables = [graph.weights(rows, WIDTH) for rows in (20, 12, 2)]
    gains = graph.weights(WIDTH), graph.weights(WIDTH)
    x, lengths = graph.EmbedLayerNormalization(
        ids, types, *tables, *gains, mask, outputs=2, **MICROSOFT
    )
    for _ in range(2):
        y = graph.MatMul(attention(graph, x, lengths), graph.weights(WIDTH, WIDTH))
        x = graph.SkipLayerNormalization(x, y, *gains, graph.weights(WIDTH), **MICROSOFT)
    path = saved(graph, [x, lengths], tmp_path, int32=[lengths])

    calls = check(path, graph.values, texts(3, 12), texts(1, 1))

    # From the first layer's attention on, only the second one's kernels follow.
    layer = ["dense", "attention", "dense", "normalise"]
    assert calls[-7:] == (2 * layer)[-7:]
    with pytest.raises(InputError, match="only 12 positions"):
        tunery.load(path.with_suffix("")).run(texts(1, 13))


def test_every_form_of_mask_and_cache(tmp_path):
    graph = Graph()
    x, other = graph.input("x", [2, 4, WIDTH]), graph.input("other", [2, 6, WIDTH])
    by_key = graph.input("by_key", [2, 4], "int32", values=[[0, 1, 2, -1], [1, 1, 0, 1]])
    by_query = np.int32(graph.random.random((2, 4, 4)) < 0.7)
    bounds = graph.input("bounds", [4], "int32", values=[3, 4, 1, 2])
    bias, past = graph.weights(1, 2, 4, 4) * 8, graph.weights(2, 2, 2, 2, 8) * 8
    wide = graph.weights(WIDTH, 40), graph.weights(40)
    by_head = graph.weights(2, 2, 6, 8) * 8, graph.weights(2, 2, 6, 8)

    def multi_head(*inputs, **attributes):
        return graph.MultiHeadAttention(*inputs, **HEADS, **attributes)

    outputs = [
        attention(graph, x, by_key, "", bias, mask_filter_value=-2.0),
        attention(graph, x, by_key, unidirectional=1, mask_filter_value=-2.0, scale=0.7),
        attention(graph, x, by_query),
        attention(graph, x, bounds),
        attention(graph, x, np.int32([2, 3, 0, 4, 8, 0, 4, 8])),
        attention(graph, x, np.int32([[0], [1]])),
        graph.Attention(x, *wide, qkv_hidden_sizes=[16, 16, 8], **HEADS),
        *attention(graph, x, np.int32([5, 6]), past, unidirectional=1, outputs=2),
        *multi_head(x, other, other, graph.weights(48), np.int32([6, 2]), outputs=3),
        multi_head(x, *by_head, graph.weights(48), unidirectional=1),
        *multi_head(x, x, x, "", "", graph.weights(2, 1, 4, 6), *past, unidirectional=1, outputs=3),
    ]

    calls = check(saved(graph, outputs, tmp_path), graph.values)

    assert calls.count("attention") == 11


def test_a_cache_starts_empty_and_grows(tmp_path):
    def step(length, earlier):
        random = np.random.default_rng(earlier)
        shapes = {"x": (1, length, WIDTH), "past": (2, 1, 2, earlier, 8)}
        floats = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        return floats | {"mask": np.int32([np.arange(earlier + length) != 1])}

    graph = Graph()
    x = graph.input("x", [1, 4, WIDTH], declared=[1, "length", WIDTH])
    past = graph.input("past", [2, 1, 2, 3, 8], declared=[2, 1, 2, "earlier", 8])
    mask = graph.input("mask", [1, 7], "int32", [1, "total"])
    outputs = attention(graph, x, mask, past, unidirectional=1, outputs=2)

    check(saved(graph, outputs, tmp_path), step(4, 3), step(5, 0), step(1, 5))


def test_packed_inputs_mean_what_separate_ones_do(tmp_path):
    """ONNX Runtime runs them only on GPUs."""
    paths = []
    for is_packed in (True, False):
        graph = Graph()
        whole, bias = graph.input("whole", [1, 4, 2, 3, 8]), graph.weights(48)
        parts = [graph.Reshape(graph.Gather(whole, n, axis=3), [1, 4, WIDTH]) for n in range(3)]
        pair = parts[0], graph.Slice(whole, [1], [3], [3]), ""
        forms = [(whole, "", ""), pair] if is_packed else [parts] * 2
        outputs = [
            graph.MultiHeadAttention(*form, bias, output=f"y{n}", **HEADS)
            for n, form in enumerate(forms)
        ]
        paths.append(graph.save(tmp_path / f"packed_{is_packed}.onnx", *outputs))

    check(paths[0], graph.values, reference=paths[1])


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([], {"do_rotary": 1}, "Attention with do_rotary"),
        ([], {"past_present_share_buffer": 1}, "Attention with past_present_share_buffer"),
        ([np.ones((1, 1, 4, 4), np.int32)], {}, "a mask of four axes"),
        ([np.ones((1, 3), np.int32)], {}, "the mask does not fit"),
        ([np.ones(3, np.int32)], {}, "the mask does not fit"),
        (["", np.ones((2, 1, 2, 3, 4), np.float32)], {}, "do not agree"),
        ([], {"qkv_hidden_sizes": [16, 16, 8]}, "do not hold queries, keys and values"),
    ],
)
def test_other_forms_are_refused_by_name(inputs, attributes, message, tmp_path):
    graph = Graph()
    y = attention(graph, graph.input("x", [1, 4, WIDTH]), *inputs, **attributes)

    with pytest.raises(InputError, match=message):
        load_graph(open_source(saved(graph, [y], tmp_path), graph.values))
