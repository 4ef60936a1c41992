"""Decoders with a cache, and the operators that ONNX Runtime's model builder writes."""

import ml_dtypes
import numpy as np
import pytest

import tunery
from tests.compiling import calls_of, open_source, operators, unverified, unverified_source
from tests.decoder_graphs import (
    DEPTH,
    HEADS,
    MICROSOFT,
    SHARED,
    WIDTH,
    angle_tables,
    built_decoder,
    exported_decoder,
    in_blocks,
)
from tests.devices import preset
from tests.graphs import Graph, run_onnxruntime
from tunery import InputError
from tunery_compiler.cases import case_of
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph.passes.lower import block_products
from tunery_compiler.verification.reference import run_model

BOTH_HEADS = {"num_heads": HEADS, "kv_num_heads": SHARED, "domain": MICROSOFT}


def assert_each_is_close(outputs, expected):
    for name, wanted in expected.items():
        assert outputs[name].dtype == wanted.dtype
        scale = (1e-2 if wanted.dtype == np.float16 else 2e-5) * abs(wanted).max(initial=0)
        np.testing.assert_allclose(outputs[name], wanted, 0, scale, err_msg=name, strict=True)


def call(names, batch, new, cached, seed=0):
    random = np.random.default_rng(seed)
    known = {
        "input_ids": random.integers(60, size=(batch, new)),
        "attention_mask": np.ones((batch, cached + new), np.int64),
        "position_ids": np.tile(np.arange(cached, cached + new), (batch, 1)),
    }
    shape = batch, SHARED, cached, DEPTH
    return {name: known.get(name, random.standard_normal(shape, np.float32)) for name in names}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    path, inputs = exported_decoder(folder / "m.onnx")
    return path, list(inputs), unverified_source(open_source(path, inputs), folder / "out", 2)


def test_an_exported_decoder_takes_prompts_and_steps_and_repeats_no_head(exported):
    path, names, artifact = exported
    model = tunery.load(artifact)
    for sizes in [(1, 21, 0), (1, 1, 0), (1, 1, 37), (3, 1, 16), (2, 3, 5), (2, 6, 9)]:
        inputs = call(names, *sizes)
        inputs["attention_mask"][1:, :2] = 0
        assert_each_is_close(model.run(inputs), run_onnxruntime(path, inputs))
    kernels = operators(calls := calls_of(artifact))
    assert [kernels.count(name) for name in ("attention", "rotary", "append")] == [2, 4, 4]
    assert sum(each["kernel"].startswith(("expand", "concat")) for each in calls) == 1  # The mask.


def test_a_cache_is_not_copied_on_its_way_and_is_the_callers_to_keep(exported):
    _, names, artifact = exported
    model, inputs, kept = tunery.load(artifact), call(names, 1, 4, 0), []
    for length in range(4, 10):
        outputs = model.run(inputs)
        kept.append((outputs, {name: array.copy() for name, array in outputs.items()}))
        inputs = call(names, 1, 1, length, seed=length)
        inputs |= {name: outputs[name.replace("past_key_values", "present")] for name in names[2:6]}
    del model

    assert not outputs["present.0.key"].flags.owndata
    for outputs, copies in kept:
        assert all(np.array_equal(outputs[name], copies[name]) for name in copies)


def test_a_built_decoder_is_verified_on_a_prompt_and_on_a_step(tmp_path):
    path, inputs = built_decoder(tmp_path / "m.onnx", layers=1)
    guessed = {name: a[..., :7] if a.ndim == 4 else a for name, a in inputs.items()}

    cases = case_of(open_source(path, guessed)).at_every_size

    names = "input_ids", "past_key_values.0.key", "attention_mask"
    shapes = [[case.inputs[name].shape for name in names] for case in cases]
    assert all(past[3] == DEPTH and ids[1] + past[2] == mask[1] for ids, past, mask in shapes)
    lengths = {(ids[1], past[2]) for ids, past, _ in shapes}
    assert (5, 0) in lengths and any(new == 1 < cached for new, cached in lengths)


def test_grouped_attention_in_all_its_forms(tmp_path):
    g = Graph()
    query, key, value = (
        g.input(name, [1, 5, n * DEPTH], declared=["batch", "new", n * DEPTH])
        for name, n in (("query", HEADS), ("key", SHARED), ("value", SHARED))
    )
    declared = ["batch", SHARED, "cached", DEPTH]
    past = [g.input(name, [1, SHARED, 3, DEPTH], declared=declared) for name in ("keys", "values")]
    lengths = (
        g.input("lasts", [1], "int32", ["batch"], [7]),
        g.input("total", [], "int32", values=8),
    )
    positions = g.input("positions", [1, 5], "int64", ["batch", "new"], range(5))
    bias = g.input("bias", [1, HEADS, 5, 8], declared=[1, HEADS, "new", "all"])
    whole, packed = angle_tables(DEPTH), [g.Concat(query, key, value, axis=-1), "", ""]
    forms = [
        (packed, [*whole], {"do_rotary": 1, "local_window_size": 3}),
        (None, [*whole, positions, bias], {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1}),
        (None, ["", "", "", "", g.weights(HEADS)], {"softcap": 2.0, "causal": 0}),
    ]
    outputs = [
        g.GroupQueryAttention(
            *(heads or [query, key, value]), *past, *lengths, *more, outputs=3, **BOTH_HEADS, **form
        )
        for heads, more, form in forms
    ]
    path = g.save(tmp_path / "m.onnx", *(name for each in outputs for name in each))
    model = tunery.load(unverified_source(open_source(path, g.values), tmp_path / "out"))

    def inputs_for(new, cached, lasts, total):
        sizes = {"batch": len(lasts), "new": new, "cached": cached, "all": total}
        axes = {each.name: each.type.tensor_type.shape.dim for each in g.inputs}
        shapes = {n: [sizes.get(a.dim_param, a.dim_value) for a in own] for n, own in axes.items()}
        drawn = {
            name: g.random.standard_normal(shape, np.float32) for name, shape in shapes.items()
        }
        places = g.random.integers(50, size=shapes[positions])
        return drawn | {"lasts": np.int32(lasts), "total": np.array(total, "i"), positions: places}

    # Prompts with padding, steps of unequal lengths, a later prompt, and a buffer with room.
    for sizes in [
        (9, 0, [8, 2], 9),
        (1, 20, [20, 4], 21),
        (6, 3, [8], 9),
        (1, 30, [17], 18),
        (4, 9, [3], 4),
    ]:
        inputs = inputs_for(*sizes)
        assert_each_is_close(model.run(inputs), run_onnxruntime(path, inputs))
    for sizes in [(1, 4, [5], 5), (1, 4, [-1], 5), (3, 4, [0], 7), (1, 2, [4], 5), (3, 0, [2], 2)]:
        with pytest.raises(InputError, match="GroupQueryAttention"):
            model.run(inputs_for(*sizes))


def test_onnxs_own_operators_get_the_same_kernels(tmp_path):
    g, tables = Graph(opset=23), angle_tables(DEPTH)
    query, key = g.input("query", [1, HEADS, 1, DEPTH]), g.input("key", [1, SHARED, 40, DEPTH])
    query = g.RotaryEmbedding(query, *tables, g.input("place", [1, 1], "int64", values=[39]))
    mask = g.input("mask", [1, HEADS, 1, 40], "bool", values=np.arange(HEADS * 40) % 80 > 50)
    path = g.save(tmp_path / "m.onnx", g.Attention(query, key, key, mask))

    artifact = unverified(path, g.values, tmp_path / "out")

    assert_each_is_close(tunery.load(artifact).run(g.values), run_onnxruntime(path, g.values))
    calls = calls_of(artifact)
    assert {"rotary", "attention"} <= set(operators(calls))
    before = calls[: operators(calls).index("attention")]
    assert not any(each["kernel"].startswith("expand") for each in before)


def test_rotary_embedding_in_all_its_forms(tmp_path):
    g = Graph()
    tokens, heads = g.input("tokens", [2, 3, WIDTH]), g.input("heads", [2, HEADS, 3, DEPTH])
    each = g.input("each", [2, 3], "int64", values=[4, 9, 0, 255, 7, 7])
    first = g.input("first", [1], "int64", values=[11])
    part = {"rotary_embedding_dim": 8, "num_heads": HEADS}
    outputs = [
        g.RotaryEmbedding(data, places, *angle_tables(channels), domain=MICROSOFT, **form)
        for data, places, channels, form in [
            (tokens, each, DEPTH, {}),
            (heads, first, DEPTH, {"interleaved": 1}),
            (tokens, first, 8, part),
            (heads, each, 8, part | {"interleaved": 1}),
        ]
    ]
    path = g.save(tmp_path / "m.onnx", *outputs)
    model = tunery.load(unverified(path, g.values, tmp_path / "out"))

    assert_each_is_close(model.run(g.values), run_onnxruntime(path, g.values))
    for position in (-1, 254):
        with pytest.raises(InputError, match="RotaryEmbedding"):
            model.run(g.values | {"first": np.array([position])})


def test_weights_in_blocks_in_all_their_forms_stay_narrow(tmp_path):
    g, depth, columns = Graph(opset=21), 200, 130
    x = g.input("x", [1, 3, depth])
    outputs = [
        in_blocks(g, x, depth, columns, *form, **more)
        for form, more in [
            ((4, 32, None, g.weights(columns)), {"accuracy_level": 4}),
            ((4, 16, "uint8"), {}),
            ((4, 64, "float32"), {"accuracy_level": 4}),
            ((8, 128, "uint8"), {"accuracy_level": 4}),
            ((2, 32, "uint8"), {}),
        ]
    ]
    nibbles = g.random.integers(-8, 8, (depth, columns)).astype(ml_dtypes.int4)
    by_column = g.DequantizeLinear(nibbles, g.weights(7, columns), axis=0, block_size=32)
    by_row = g.DequantizeLinear(nibbles, g.weights(depth, 5), axis=1, block_size=32)
    rows = g.input("rows", [2, 2], "int64", values=[0, 199, -3, 17])
    path = g.save(tmp_path / "m.onnx", *outputs, g.MatMul(x, by_column), g.Gather(by_row, rows))
    artifact = unverified(path, g.values, tmp_path / "out")

    assert_each_is_close(tunery.load(artifact).run(g.values), *run_model(path, g.values))
    assert operators(calls_of(artifact)).count("block_dense") == 6
    assert (artifact / "model.params").stat().st_size < 7.5 * depth * columns


def test_tables_in_blocks_in_all_their_forms(tmp_path):
    g = Graph(opset=21)
    rows = g.input("rows", [2, 3], "int32", values=[0, 4, -1, 5, -6, 2])

    def drawn(dtype, *shape):
        return g.random.integers(256, size=shape).astype(np.uint8).astype(dtype)

    forms = [
        (drawn("uint8", 5, 24), g.weights(5, 3), [drawn("uint8", 5, 2)], {}),
        (drawn("uint8", 5, 32), g.weights(5, 2), [], {"bits": 8}),
        (drawn(ml_dtypes.int4, 5, 37), g.weights(5, 3), [], {}),
        (
            drawn(ml_dtypes.uint4, 20, 5, 3),
            g.weights(2, 5, 3),
            [drawn(ml_dtypes.uint4, 2, 5, 3)],
            {"gather_axis": 1, "quantize_axis": 0},
        ),
    ]
    outputs = [
        g.GatherBlockQuantized(table, rows, scales, *zeros, block_size=16, domain=MICROSOFT, **form)
        for table, scales, zeros, form in forms
    ]
    path = g.save(tmp_path / "m.onnx", *outputs)

    model = tunery.load(unverified(path, g.values, tmp_path / "out"))

    assert_each_is_close(model.run(g.values), run_onnxruntime(path, g.values))


def test_a_target_without_the_kernel_rounds_the_input_alike(tmp_path, monkeypatch):
    g, lower = Graph(), block_products.lower_block_products
    path = g.save(tmp_path / "m.onnx", in_blocks(g, g.input("x", [3, 40]), 40, 8, accuracy_level=4))
    monkeypatch.setattr(
        "tunery_compiler.graph.passes.lower_block_products",
        lambda graph, target: lower(graph, preset("cuda-sm90")),
    )

    artifact = unverified(path, g.values, tmp_path / "out")

    assert "block_dense" not in operators(calls_of(artifact))
    assert_each_is_close(tunery.load(artifact).run(g.values), run_onnxruntime(path, g.values))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K": 96}, "does not fit K and N"),
        ({"bits": "4"}, "its bits is missing or of a wrong type"),
        ({"bits": 3}, "2, 4 or 8 bits"),
        ({"block_size": 24}, "power of two"),
        ({"weight_prepacked": 1}, "packed for a GPU"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(changes, message, tmp_path):
    g, sizes = Graph(), {"K": 64, "N": 2, "block_size": 32} | changes
    weights = np.zeros((2, 2, 16), np.uint8), g.weights(2, 2)
    y = g.MatMulNBits(g.input("x", [1, 64]), *weights, domain=MICROSOFT, **sizes)
    with pytest.raises(InputError, match=message):
        load_graph(open_source(g.save(tmp_path / "m.onnx", y), g.values))
