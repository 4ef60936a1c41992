"""What differs between a job of an MXNet model and one of an ONNX model."""

import json

import numpy as np
import pytest

import tunery
from tests.commands import tunery_command
from tests.compiling import build, source_of
from tests.graphs import Graph
from tests.mxnet_models.cases import CASES
from tests.uploads import zipped
from tunery.arrays import read_npz, write_npz
from tunery_compiler import RecordFile, apply_history_best, import_model, tune
from tunery_compiler.frontend.source import as_onnx
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.reference import reference_case

MODULE = CASES["module"]


def test_an_archive_compiles_and_runs_and_the_manifest_names_each_reference(tmp_path):
    home, archive, out = tmp_path / "home", tmp_path / "Mein Modell é.ZIP", tmp_path / "out"
    files = {f"v1/{path.name}": path.read_bytes() for path in (MODULE.symbol, MODULE.params)}
    archive.write_bytes(zipped(files))
    (shape,) = (array.shape for array in MODULE.inputs.values())
    inputs, outputs = MODULE.samples.values()

    def reference(*options):
        done = tunery_command(home, "compile", archive, "-o", out, "--trials=0", *options)
        assert done.returncode == 0, done.stderr
        return json.loads((out / "manifest.json").read_text())["verification"]["reference"]

    assert reference("--shape", "x".join(map(str, shape))).endswith("conversion from MXNet")
    assert reference("--sample-inputs", inputs, "--sample-outputs", outputs) == "sample outputs"
    ran = tunery_command(home, "run", out, "--inputs", inputs, "--outputs", tmp_path / "y.npz")
    assert ran.returncode == 0, ran.stderr
    assert compare(read_npz(tmp_path / "y.npz"), MODULE.expected).mismatch is None


@pytest.mark.parametrize(
    ("change", "code"),
    [(np.flip, "verification_failed"), (np.float64, "invalid_samples")],
    ids=["values", "type"],
)
def test_sample_outputs_that_disagree_fail_the_job(change, code, tmp_path):
    write_npz(wrong := tmp_path / "y.npz", {n: change(a) for n, a in MODULE.expected.items()})
    samples = MODULE.samples | {"sample_outputs": wrong}
    with pytest.raises(tunery.TuneryError) as raised:
        build(MODULE.symbol, MODULE.inputs, tmp_path / "out", params=MODULE.params, **samples)
    assert raised.value.code == code
    assert ("agrees with ONNX Runtime" in raised.value.message) == (change is np.flip)


@pytest.mark.parametrize("name", ["bert_gluonnlp_0_9", "bert_gluonnlp_0_10"])
def test_generated_token_ids_and_lengths_are_whole_and_in_range_though_floats(name):
    case = CASES[name]
    inputs = {name: np.repeat(array, 20, axis=0) for name, array in case.inputs.items()}
    with as_onnx(source_of(case.symbol, inputs, params=case.params)) as source:
        drawn = reference_case(source).inputs
    words, segments, lengths = (set(drawn[f"data{n}"].ravel()) for n in range(3))
    assert len(words) > 40 and words <= set(range(50)) and segments == {0, 1}
    assert len(lengths) > 5 and lengths <= set(range(1, 10))


def test_the_library_takes_params_and_types():
    case = CASES["gluon_recurrent"]
    options = {"shapes": {"data": (3, 8)}, "dtypes": {"data": "int32"}}
    model = import_model(case.symbol, params=case.params, **options)
    assert [array.dtype for array in model.cases[0].inputs.values()] == ["int32"]
    with pytest.raises(tunery.InputError, match="Give `params`"):
        import_model(case.symbol, **options)


def narrow_resnet18(path):
    """With the layers of the fixture, and other weights."""
    graph = Graph()

    def convolution(x, channels, filters, size, stride):
        weights = graph.weights(filters, channels, size, size)
        x = graph.Conv(x, weights, pads=[size // 2] * 4, strides=[stride] * 2)
        return graph.batch_norm(x, filters)

    x, channels = graph.Relu(convolution(graph.input("image", [1, 3, 33, 33]), 3, 4, 7, 2)), 4
    x = graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width in (4, 4, 8, 8, 16, 16, 32, 32):
        stride = width // channels
        y = convolution(graph.Relu(convolution(x, channels, width, 3, stride)), width, width, 3, 1)
        shortcut = x if stride == 1 else convolution(x, channels, width, 1, stride)
        x, channels = graph.Relu(graph.Add(y, shortcut)), width
    x = graph.Flatten(graph.GlobalAveragePool(x))
    return graph.save(path, graph.Gemm(x, graph.weights(10, 32), graph.weights(10), transB=1))


def test_a_resnet_has_the_workloads_of_its_onnx_twin_and_takes_its_records(tmp_path):
    case, records = CASES["zoo_resnet18_v1"], RecordFile(tmp_path / "records.jsonl")
    twin = import_model(narrow_resnet18(tmp_path / "twin.onnx"), threads=1)
    model = import_model(case.symbol, params=case.params, threads=1, **case.samples)
    options = tunery.TuningOptions(trials=3, tuner="random")
    assert tune(twin, records, options, tasks=twin.tasks[:1]).trials == 3

    assert {t.key: t.calls for t in model.tasks} == {t.key: t.calls for t in twin.tasks}
    assert tune(model, records, options, tasks=model.tasks[:1]).trials == 0
    assert apply_history_best(model, records)[model.tasks[0].workload].record
