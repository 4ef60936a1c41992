"""Open sizes, from the command to the artifact."""

import numpy as np
import pytest

import tunery
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.sized_models import text_model

QUICK = "-o", "out", "--trials=0", "--threads=1"


def text(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": ids % 2}


def test_one_artifact_takes_every_size_in_its_ranges(command, tmp_path):
    path, _ = text_model(tmp_path / "m.onnx")
    status, shown, _ = command("compile", path, *QUICK, "--shape=ids=?,2..20")

    assert status == 0 and "batch (typically 1), length=2..20 (typically 20)" in shown
    assert " ms at ids 1x20, mask 1x20\n" in shown
    model = tunery.load("out")
    for inputs in (text(1, 2), text(7, 13), text(2, 20)):
        assert_matches_onnxruntime(model.run(inputs), path, inputs)
    with pytest.raises(tunery.InputError, match="'length' must be from 2 to 20"):
        model.run(text(1, 21))

    row = "mask   int64[batch, length=2..20]  [1, 20]"
    assert row in command("inspect", path, "--shape=ids=?,2..20")[1]
    assert row in (shown := command("inspect", "out")[1]) and " ms at ids 1x20" in shown
    assert command("inspect", "out", "--shape=ids=1,2")[0] == command("inspect", ".")[0] == 2

    status, job, said = command(
        "compile", path, *QUICK, "--shape=mask=?,2..20", "--max-latency=0.001us", "--json"
    )
    assert (status, job["cache"]) == (3, "hit") and "(timed at ids 1x20, mask 1x20)" in said
    assert job["inputs"][0]["shape"] == [1, 20]
    assert job["open_shape_sets"] == command("inspect", "out", "--json")[1]["shape_sets"]


def test_a_job_shows_the_typical_size_that_the_reference_took(command, tmp_path):
    g = Graph()
    x = g.input("x", [64], declared=[None])
    path = g.save(tmp_path / "m.onnx", g.Relu(g.Reshape(x, [-1, 64])))
    for cache in ("miss", "hit"):
        _, job, _ = command("compile", path, *QUICK, "--json")
        (size,) = job["open_shape_sets"][0][0]["shape"]
        assert (job["cache"], size["name"], size["typical"] % 64) == (cache, "x[0]", 0)
        assert job["speed"]["input_shapes"] == {"x": [size["typical"]]}
