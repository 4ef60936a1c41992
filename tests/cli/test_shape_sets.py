"""One job for several sets of shapes."""

import json

import numpy as np
import pytest

import tunery
from tests.commands import tunery_command
from tests.graphs import Graph, assert_matches_onnxruntime

SIZES = [(1, 4), (8, 4), (1, 16)]


def inputs_for(batch, length):
    random = np.random.default_rng(batch)
    return {"ids": random.integers(0, 500, (batch, length)), "gain": random.random(batch, "f4")}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder, g = tmp_path_factory.mktemp("sets"), Graph()
    x = g.Gather(g.weights(500, 64), g.input("ids", [1, 1], "int64", declared=["batch", "length"]))
    gain = g.Unsqueeze(g.input("gain", [1], declared=["batch"]), [1, 2])
    path = g.save(folder / "m.onnx", g.Mul(g.MatMul(x, g.weights(64, 256)), gain))
    np.savez(folder / "x.npz", **inputs_for(8, 4))

    def compile_with(sizes, *options):
        shapes = [f"--shape=ids={batch},{length}" for batch, length in sizes]
        arguments = path, "-o", folder / "out", "--json", "--threads=1", *shapes, *options
        done = tunery_command(folder / "home", "compile", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    job = compile_with([*SIZES, SIZES[0]], "--trials=6", "--sample-inputs", folder / "x.npz")
    return folder, job, compile_with


def test_run_picks_by_shape(compiled):
    folder, job, _ = compiled
    assert [tuple(inputs[0]["shape"]) for inputs in job["shape_sets"]] == SIZES
    assert (job["tuning"]["kernels"], job["verification"]["status"]) == (3, "passed")
    model = tunery.load(folder / "out")
    for inputs in (inputs_for(*size) for size in SIZES * 2):
        assert_matches_onnxruntime(model.run(inputs), folder / "m.onnx", inputs)
        assert model.profile(inputs)
    with pytest.raises(
        tunery.InputError, match=r"takes .*int64\[1, 16\].* got 'ids' as int64\[2, 4\]"
    ):
        model.run(inputs_for(2, 4))


def test_weights_that_are_packed_alike_are_stored_once(compiled):
    import tvm

    folder = compiled[0] / "out"
    stored = tvm.runtime.load_param_dict((folder / "model.params").read_bytes())
    variants = json.loads((folder / "graph.json").read_text())["variants"]
    assert len({tensor.numpy().tobytes() for tensor in stored.values()}) == len(stored) <= 4
    assert {name for variant in variants for name in variant["parameters"]} == set(stored)
    assert len({variant["parameters"][0] for variant in variants}) == 1


def test_the_same_sets_are_a_hit_and_fewer_reuse_their_records(compiled):
    *_, compile_with = compiled
    assert compile_with(SIZES, "--trials=6")["cache"] == "hit"
    fewer = compile_with(SIZES[:2], "--trials=0", "-o", compiled[0] / "fewer")
    assert (fewer["cache"], fewer["tuning"]["reused"]) == ("miss", 2)
