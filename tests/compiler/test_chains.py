"""Runs of layers in a model: which are found, and that either way of building them is right."""

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, Notebook, build, calls_of, covered, operators, source_of
from tests.graphs import Graph, assert_matches_onnxruntime
from tunery.documents import TuningOptions
from tunery_common.cores import Cores
from tunery_common.settings import lock_dir
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.importing import import_source
from tunery_compiler.kernels.candidates import Candidates
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.target import Target
from tunery_compiler.tuning.driver import tune_model
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.workloads import Chain, Dense, parse_workload


def depthwise(g, x, channels, stride=1):
    window = {"group": channels, "pads": [1] * 4, "strides": [stride] * 2}
    return g.Relu(g.Conv(x, g.weights(channels, 1, 3, 3), g.weights(channels), **window))


def inverted_residual(g, x):
    """Returns its result, and the expanded image."""
    wide = g.Relu(g.Conv(x, g.weights(64, 8, 1, 1), g.weights(64)))
    return g.Add(g.Conv(depthwise(g, wide, 64), g.weights(8, 64, 1, 1)), x), wide


def imported(g, folder, *outputs, threads=1):
    path = g.save(folder / "model.onnx", *outputs)
    return import_source(source_of(path, g.values), Target(HOST.hardware, threads))


def chains(model):
    return [task for task in model.tasks if isinstance(task.workload, Chain)]


def written(model, name, folder):
    templates = (each for task in chains(model) for each in task.templates if each.name == name)
    chosen = {each.workload: Candidates([each]).default for each in templates}
    return write_artifact(model.program, model.defaults | chosen, folder / name).folder


@pytest.mark.parametrize("threads", [1, 2])
def test_a_build_has_either_a_chains_kernel_or_those_of_its_layers(tmp_path, threads):
    g = Graph()
    x = g.Conv(g.input("x", [1, 3, 96, 96]), g.weights(8, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
    result, _ = inverted_residual(g, inverted_residual(g, x)[0])
    model = imported(g, tmp_path, result, threads=threads)
    assert [len(task.workload.layers) for task in chains(model)] == [3]
    assert sum(task.calls for task in model.tasks) == len(model.program.calls(model.defaults))

    fused, apart = (written(model, name, tmp_path) for name in ("depth_first", "layer_by_layer"))

    assert operators(calls_of(fused)) == ["conv", "chain", "chain", "transpose"]
    assert operators(calls_of(apart)) == ["conv", *["dense", "conv", "dense"] * 2, "transpose"]
    assert covered(calls_of(fused))[1][:6] == ["Conv", "Relu", "Conv", "Relu", "Conv", "Add"]
    for folder in (fused, apart):
        loaded = tunery.load(folder)
        assert_matches_onnxruntime(loaded.run(g.values), model.source.model, g.values)
        assert set(loaded.profile(g.values)) == {call["kernel"] for call in calls_of(folder)}
    sizes = [(folder / "model.params").stat().st_size for folder in (fused, apart)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1), "The weights are stored once."


def test_a_first_layer_and_its_pool_are_a_chain(tmp_path):
    g = Graph()
    x = g.Conv(g.input("x", [2, 3, 90, 100]), g.weights(32, 3, 7, 7), pads=[3] * 4, strides=[2, 2])
    pooled = g.MaxPool(g.Relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    model = imported(g, tmp_path, pooled)

    fused = written(model, "depth_first", tmp_path)

    assert operators(calls_of(fused)) == ["chain", "transpose"]
    assert_matches_onnxruntime(tunery.load(fused).run(g.values), model.source.model, g.values)


def test_a_result_that_another_reads_ends_a_chain(tmp_path):
    g = Graph()
    model = imported(g, tmp_path, *inverted_residual(g, g.input("x", [1, 8, 48, 48])))

    assert [layer.operator for task in chains(model) for layer in task.workload.layers] == [
        "conv",
        "dense",
    ]
    outputs = tunery.load(written(model, "depth_first", tmp_path)).run(g.values)
    assert_matches_onnxruntime(outputs, model.source.model, g.values)


def test_pixels_that_are_cut_into_other_lines_end_a_chain(tmp_path):
    g = Graph()
    x = g.Transpose(depthwise(g, g.input("x", [1, 64, 48, 48]), 64), perm=[0, 2, 3, 1])
    x = g.Transpose(g.Relu(g.Reshape(x, [1, 24, 96, 64])), perm=[0, 3, 1, 2])
    assert not chains(imported(g, tmp_path, depthwise(g, x, 64)))


def test_small_images_make_no_chain(tmp_path):
    g = Graph()
    result, _ = inverted_residual(g, g.input("x", [1, 8, 14, 14]))
    assert not chains(imported(g, tmp_path, result))


def test_a_chain_in_a_loop_runs_in_every_round(tmp_path):
    g = Graph()
    x = g.input("x", [1, 8, 48, 48])
    body = g.loop_body(lambda _, more, x: [more, inverted_residual(g, x)[0]], "float32")
    body.input[2].type.CopyFrom(g.inputs[0].type)
    model = imported(g, tmp_path, g.Loop(np.int64(3), np.bool_(True), x, body=body))

    fused = written(model, "depth_first", tmp_path)

    assert "chain" in operators(calls_of(fused))
    assert_matches_onnxruntime(tunery.load(fused).run(g.values), model.source.model, g.values)


def test_a_record_of_layers_that_pass_no_image_on_is_no_workload():
    layer = Dense(rows=4, depth=4, columns=4).model_dump()
    with pytest.raises(ValueError, match="pass one image on"):
        parse_workload({"operator": "chain", "layers": [layer, layer]})


@pytest.mark.parametrize("side", [48, 112], ids=["within the cache", "beyond it"])
def test_tuning_stores_the_race_of_a_chain_and_a_second_job_reuses_it(tmp_path, side):
    g, notebook = Graph(), Notebook()
    result, _ = inverted_residual(g, g.input("x", [1, 8, side, side]))
    model = imported(g, tmp_path, result)
    job = TuningJob(TuningOptions(ops=["chain"], trials=2), Cores(lock_dir()))

    with open_executor(HOST, job.cores) as executor:
        tuned = tune_model(model, model.tasks, notebook, job, executor, lambda _: 0, lambda _: 0)

    (chain,) = chains(model)
    raced = {record.template for record in tuned.history.records(chain) if record.status == "ok"}
    assert raced == {"depth_first", "layer_by_layer"}
    chosen = tuned.history.selection()[chain.workload]
    again = build(model.source.model, g.values, tmp_path / "again", notebook)
    assert ("chain" in operators(calls_of(again))) == chosen.template.fuses_layers
