"""A loaded artifact with open sizes."""

import json
from dataclasses import replace

import numpy as np
import psutil
import pytest

import tunery
from tests.compiling import HOST, unverified_source
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.memory import in_new_process
from tests.sized_models import BATCH, LENGTH, sized_source, text_model
from tunery.documents import OpenSize
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.importing import import_source

SIZES = [BATCH.model_copy(update={"max": 10**6}), OpenSize(name="length", typical=16, min=2)]


def text(batch, length, mask_length=None):
    ids = np.arange(batch * length).reshape(batch, length) % 50
    return {"ids": ids, "mask": np.ones((batch, mask_length or length), np.int64)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    path, inputs = text_model(folder / "m.onnx")
    source = sized_source(path, inputs, ids=SIZES, mask=SIZES)
    return path, unverified_source(source, folder / "out")


@pytest.fixture(scope="module")
def model(built):
    return tunery.load(built[1])


def test_it_takes_any_size_in_any_order_and_keeps_no_result(built, model):
    feeds = [text(*shape) for shape in [(2, 5), (0, 3), (13, 64), (1, 2), (2, 5), (40, 9)]]
    feeds.append({name: array.T for name, array in text(7, 3).items()})
    for feed, result in zip(feeds, list(map(model.run, feeds)), strict=True):
        assert_matches_onnxruntime(result, built[0], feed)


def test_it_describes_its_sizes_in_a_format_of_their_own(built, model):
    assert model.inputs[0].describe() == "int64[batch=0..1000000, length=2..]"
    assert model.shape_sets[0][1].typical_shape == [1, 16]
    assert json.loads((built[1] / "graph.json").read_text())["format"] == 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (text(1, 1), "'ids' has size 1 on axis 1, but 'length' must be at least 2"),
        (text(10**6 + 1, 0), "size 1000001 on axis 0, but 'batch' must be from 0 to 1000000"),
        (text(1, 5, 6), "'length': it is 5 on axis 1 of 'ids', but 6 on axis 1 of 'mask'"),
        (text(1, 65), r"Gather node .* The model got 'ids' as int64\[1, 65\]"),
        (text(1, 5) | {"mask": np.ones(5, np.int64)}, r"must be int64\[batch"),
    ],
)
def test_a_size_that_it_cannot_take_is_named_and_does_no_harm(inputs, message, built, model):
    with pytest.raises(tunery.InputError, match=message):
        model.run(inputs)
    assert_matches_onnxruntime(model.run(text(2, 3)), built[0], text(2, 3))


def test_sizes_that_no_memory_holds_are_refused(model):
    huge = np.broadcast_to(np.int64(0), (10**6, 2**30))
    with pytest.raises(tunery.InputError, match=r"not enough memory .* int64\[1000000, "):
        model.run({"ids": huge, "mask": huge})
    assert model.run(text(2, 3))["y"].shape == (2, 3, 8)


def memory_growth(artifact):
    model, random, process = tunery.load(artifact), np.random.default_rng(0), psutil.Process()

    def used_after(calls):
        for batch, length in random.integers(2, 65, (calls, 2)):
            model.run(text(batch, length))
        return process.memory_info().rss

    before = used_after(500)
    return used_after(10_000) - before


def test_memory_stays_flat_over_changing_sizes(built):
    assert in_new_process(memory_growth, built[1]) < 2**21


def test_a_fixed_set_wins_over_an_open_one(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Neg(g.input("x", [4], declared=["length"])))
    source = sized_source(path, g.values, x=[LENGTH.model_copy(update={"max": 20})])
    sets = [source.inputs, sized_source(path, g.values).inputs]
    imported = import_source(replace(source, shape_sets=sets), HOST)
    write_artifact(imported.program, imported.defaults, tmp_path / "out")
    model = tunery.load(tmp_path / "out")
    kernels = [{call.kernel for call in f.variant.calls} for f in imported.program.functions]

    assert [set(model.profile({"x": np.ones(n, np.float32)})) for n in (5, 4)] == kernels
    with pytest.raises(tunery.InputError, match=r"float32\[4\]; or .* from 0 to 20"):
        model.run({"x": np.ones(21, np.float32)})
