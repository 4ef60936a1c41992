"""The search for precisions, from a model and its calibration inputs to a verified artifact.

Its target has no device, so that estimates, and no timing, decide what is faster.
"""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, Notebook, open_source, source_of, unverified_source
from tests.devices import Lab, preset
from tests.graphs import Graph, run_onnxruntime
from tests.mxnet_models.cases import CASES
from tests.narrow_graphs import distance
from tunery.arrays import write_npz
from tunery.documents import TuningOptions
from tunery.errors import InputError, TuneryError
from tunery_common.cores import Cores
from tunery_common.host_cpu import cpu_features
from tunery_common.settings import lock_dir
from tunery_compiler import RecordFile, apply_history_best, build, import_model
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.frontend.source import Narrowing, Source
from tunery_compiler.importing import import_source
from tunery_compiler.narrowing import writing
from tunery_compiler.narrowing.driver import narrow
from tunery_compiler.narrowing.inputs import split
from tunery_compiler.packing.pack import PackOptions
from tunery_compiler.pipeline import compile_model, verify_again
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.verification.reference import run_model

TARGET = preset("x86-64-v3")
WIDTH = 64


def drawn(seed, rows=24):
    return {"x": np.random.default_rng(seed).standard_normal((rows, WIDTH), np.float32)}


def saved(folder, sets):
    folder.mkdir()
    for number, inputs in enumerate(sets):
        write_npz(folder / f"{number}.npz", inputs)
    return {file.name: file for file in sorted(folder.iterdir())}


def branches(path, rows=24, ending=lambda graph, y: y):
    """The sum of two like layers. The one called `loud` makes nearly all of it."""
    graph = Graph()
    x = graph.input("x", [24, WIDTH], declared=[rows, WIDTH])
    loud = graph.MatMul(x, graph.weights(WIDTH, WIDTH), name="loud")
    quiet = graph.MatMul(graph.Neg(x), graph.weights(WIDTH, WIDTH) / 20, name="quiet")
    return graph.save(path, ending(graph, graph.Add(loud, quiet, output="y")))


def search(source, folder, sets, precision="auto", budget_s=120, clock=None, **request):
    """Returns the model as the search leaves it."""
    narrowing = Narrowing(precision, saved(folder / "inputs", sets), **request)
    model, cores = import_source(replace(source, narrowing=narrowing), TARGET), Cores(lock_dir())
    cores.clock = clock or cores.clock
    return narrow(model, None, TuningJob(TuningOptions(budget_s=budget_s), cores), folder, id, id)


def precisions(accuracy):
    return {layer.name: layer.precision for layer in accuracy.layers}


def test_a_sensitive_layer_stays_wide_and_the_error_holds_on_new_inputs_of_any_size(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "_LARGEST_FILE_BYTES", 0)  # As for a model of over 2 GB.
    path, notebook, out = branches(tmp_path / "m.onnx", "rows"), Notebook(), tmp_path / "out"
    files = saved(tmp_path / "inputs", (drawn(seed, 20 + seed) for seed in range(12)))
    source = replace(open_source(path, drawn(0)), narrowing=Narrowing("auto", files, 0.002))
    job, packing = TuningJob(TuningOptions(), Cores(lock_dir())), PackOptions(None, None, 2**60)

    compile_model(source, TARGET, out, store=notebook, job=job, listener=notebook, packing=packing)

    manifest = read_manifest(out)
    accuracy, check = manifest.accuracy, manifest.verification.host_check
    assert precisions(accuracy)["loud"] == "float32" != precisions(accuracy)["quiet"]
    assert 0 < accuracy.measured_error < accuracy.error <= accuracy.limit == 0.002
    assert accuracy.held_out_inputs == 4 and accuracy.speedup > 1 and accuracy.times_are_estimates
    assert [plan.chosen for plan in accuracy.plans].count(True) == 1
    assert any(plan.error > 0.002 for plan in accuracy.plans)
    assert check.status == "passed" and check.reference.endswith("on the narrowed model")
    assert notebook.stages[:4] == ["importing", "calibrating", "choosing precisions", "tuning"]
    assert list(dict.fromkeys(p.unit for p in notebook.searched)) == ["inputs", "layers", "plans"]
    new = drawn(99, 500)
    expected, results = run_onnxruntime(path, new)["y"], [*run_model(out / "narrowed.onnx", new)]
    results += [tunery.load(out).run(new)] if "avx2" in cpu_features() else []
    for result in results:
        assert 0.7 * accuracy.error < distance(result["y"], expected) < 1.1 * accuracy.error

    assert "narrowed.onnx.data" in manifest.files
    unverified_source(open_source(out / "narrowed.onnx", drawn(0)), tmp_path / "again", 1, TARGET)
    assert read_manifest(tmp_path / "again").files.items() <= manifest.files.items()

    # A user's sample outputs are the float32 model's.
    write_npz(tmp_path / "x.npz", new)
    again = replace(source, sample_inputs=tmp_path / "x.npz", sample_outputs=tmp_path / "y.npz")
    arguments = again, TARGET, out, job.cores, notebook, packing
    write_npz(tmp_path / "y.npz", {"y": expected})
    verify_again(*arguments)
    assert notebook.verdict.host_check.inputs == "samples"
    write_npz(tmp_path / "y.npz", {"y": expected + 1})
    with pytest.raises(TuneryError, match="built in float32, disagrees with sample outputs"):
        verify_again(*arguments)


def test_the_held_out_inputs_can_only_reject_a_choice(tmp_path):
    """They are far larger than the others, which calibrated scales cannot follow."""
    graph = Graph()
    y = graph.Conv(graph.input("x", [1, 16, 8, 8]), graph.weights(16, 16, 3, 3), strides=[2, 2])
    sets = [{"x": graph.weights(1, 16, 8, 8)} for _ in range(9)]
    for file in split({str(number): None for number in range(9)}).held_out:
        sets[int(file.name)]["x"] *= 3
    source = source_of(graph.save(tmp_path / "m.onnx", y), graph.values)

    model = search(source, tmp_path, sets, max_error=0.05)

    assert "but not on the held-out inputs" in model.accuracy.float32_reason
    assert 0 < model.accuracy.plans[1].error < 0.05 and model.accuracy.plans[0].chosen
    assert model.original is None and not (tmp_path / "narrowed.onnx").exists()


def test_labels_are_held_to_the_limit_too(tmp_path):
    def labels(graph, y):
        return graph.ArgMax(y, axis=1, output="labels")

    source = source_of(branches(tmp_path / "m.onnx", ending=labels), drawn(0))
    accuracy = search(source, tmp_path, map(drawn, range(9))).accuracy
    assert (
        accuracy.limit_is_default
        and "No faster model kept the limit of 0.01" in accuracy.float32_reason
    )

    (more := tmp_path / "more").mkdir()
    model = search(source, more, map(drawn, range(60)), max_error=0.1)
    (output,) = model.accuracy.outputs
    assert output.kind == "labels" and 0 < output.measured_error < output.error <= 0.1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"keep_float32": ["l*", "quiet"]}, "All of the model's layers are to be kept"),
        ({"precision": "bfloat16"}, "No layer has a kernel in bfloat16 that is faster"),
        ({"budget_s": 0}, "The budget ended"),
    ],
)
def test_where_there_is_nothing_to_try_the_model_stays_and_says_why(options, reason, tmp_path):
    source = source_of(branches(tmp_path / "m.onnx"), drawn(0))
    accuracy = search(source, tmp_path, map(drawn, range(8)), **options).accuracy
    assert reason in accuracy.float32_reason and accuracy.error == 0
    assert set(precisions(accuracy).values()) == {"float32"}
    assert accuracy.cut_short_at_s == options.get("budget_s")


@pytest.mark.parametrize("budget_s", [20, 60])
def test_it_ends_within_its_budget(budget_s, tmp_path):
    """By a clock that gains a second whenever it is read."""
    source, ticks = source_of(branches(tmp_path / "m.onnx"), drawn(0)), itertools.count()
    sets = map(drawn, range(300))
    found = search(source, tmp_path, sets, budget_s=budget_s, clock=ticks.__next__).accuracy
    assert found.seconds <= budget_s == found.cut_short_at_s and found.held_out_inputs < 100


def test_a_name_that_the_model_lacks_and_a_file_that_it_cannot_run_are_refused(tmp_path):
    graph = Graph()
    rows = graph.Gather(graph.weights(5, 8), graph.input("ids", [4], "int64", values=[0, 1, 2, 3]))
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(rows, graph.weights(8, 8), name="head"))
    source = source_of(path, graph.values)
    for bad in (0, 7):  # Of those held out, and of those that give the scales.
        (folder := tmp_path / str(bad)).mkdir()
        sets = [{"ids": np.full(4, 5 if number == bad else 1)} for number in range(8)]
        with pytest.raises(InputError, match=f"calibration file '{bad}.npz'.*out of data bounds"):
            search(source, folder, sets)
    with pytest.raises(InputError, match=r"no layer 'haed' .* Did you mean 'head'\?"):
        search(source, tmp_path, sets, keep_float32=["haed"])


def test_values_of_any_kind_may_pass_between_layers(tmp_path):
    graph = Graph()
    x = graph.input("x", [24, WIDTH])
    kept, shape = graph.SequenceConstruct(x, x), graph.Shape(x)
    y = graph.MatMul(x, graph.weights(WIDTH, WIDTH), name="outer")
    branch = graph.body(lambda: [graph.MatMul(x, graph.weights(WIDTH, WIDTH), name="inner")])
    other = graph.body(lambda: [graph.Neg(y)])
    chosen = graph.If(graph.Less(graph.ReduceMin(x), 0.0), then_branch=branch, else_branch=other)
    total = graph.Sum(graph.Reshape(y, shape), chosen, graph.SequenceAt(kept, 1))
    source = source_of(graph.save(tmp_path / "m.onnx", total, y), graph.values)
    accuracy = search(source, tmp_path, map(drawn, range(8)), max_error=0.1).accuracy
    assert list(precisions(accuracy)) == ["outer"] and len(accuracy.plans) > 1
    assert 0 < min(plan.error for plan in accuracy.plans[1:]) < 0.012


def test_an_mxnet_model_for_two_sets_of_shapes(tmp_path):
    case, random = CASES["module"], np.random.default_rng(0)
    ((name, array),) = case.inputs.items()
    sets = [{name: random.standard_normal((1 + n % 2, *array.shape[1:]), "f")} for n in range(12)]
    shapes = [source_of(case.symbol, each).inputs for each in sets[:2]]

    model = search(Source(case.symbol, shapes, params=case.params), tmp_path, sets, max_error=0.2)

    assert model.accuracy.float32_reason is None and len(model.program.functions) == 2
    (actual,) = next(run_model(model.source.model, case.inputs)).values()
    assert 0 < distance(actual, *case.expected.values()) < 0.2


def test_the_library_times_on_this_machine_and_hands_the_model_back(tmp_path):
    saved(tmp_path / "inputs", map(drawn, range(8)))
    path, out = branches(tmp_path / "m.onnx"), tmp_path / "out"
    options = {"precision": "int8", "threads": HOST.threads, "keep_float32": ["loud"]}
    with pytest.raises(InputError, match="calibration"):
        import_model(path, **options)

    steps = []
    model = import_model(path, **options, calibration=tmp_path / "inputs", on_progress=steps.append)
    verdict = build(model, apply_history_best(model, RecordFile(tmp_path / "r.jsonl")), out)

    accuracy = read_manifest(out).accuracy
    assert verdict.status == "passed" and accuracy == model.accuracy and steps[0].total == 8
    assert not accuracy.times_are_estimates and precisions(accuracy)["loud"] == "float32"
    assert all(plan.ms > 0 and plan.error < 0.01 for plan in accuracy.plans) and accuracy.plans[1:]
    assert (out / "narrowed.onnx").exists() == (accuracy.float32_reason is None)


def test_plans_are_timed_on_a_remote_device(tmp_path, monkeypatch):
    saved(tmp_path / "inputs", map(drawn, range(8)))
    options = {"precision": "int8", "calibration": tmp_path / "inputs", "keep_float32": ["loud"]}
    with Lab(tmp_path) as lab:
        lab.device()
        monkeypatch.setenv("TUNERY_TARGETS", str(lab.targets_file()))
        model = import_model(branches(tmp_path / "m.onnx"), target="lab", threads=1, **options)
    accuracy = model.accuracy
    assert not accuracy.times_are_estimates and accuracy.plans[1:]
    assert all(plan.ms > 0 and 0 < plan.error < 0.01 for plan in accuracy.plans[1:])


def test_after_a_rejection_a_more_cautious_plan_is_tried(tmp_path):
    """The held-out inputs exceed the calibrated range, which a scale for each row does not mind."""
    graph = Graph()
    y = graph.MatMul(graph.input("x", [24, WIDTH]), graph.weights(WIDTH, WIDTH), name="only")
    sets = [drawn(seed) for seed in range(12)]
    for file in split({f"{n}": None for n in sorted(range(12), key=str)}).held_out:
        sets[int(file.name)]["x"] *= 3
    source = source_of(graph.save(tmp_path / "m.onnx", y), graph.values)

    accuracy = search(source, tmp_path, sets, max_error=0.1).accuracy

    fastest = min(accuracy.plans, key=lambda plan: plan.ms)
    assert fastest.layers == {"int8": 1} and fastest.error < 0.05 and not fastest.chosen
    assert precisions(accuracy) == {"only": "int8_rows"} and accuracy.error < 0.02
