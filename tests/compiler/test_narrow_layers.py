"""Layers in bfloat16, in int8 row by row, and with narrow weights: their files and kernels."""

import random
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import HOST, build, open_source, source_of, unverified, unverified_source
from tests.devices import preset
from tests.graphs import Graph
from tests.guards import outputs_within_guards
from tests.kernels import any_x86
from tests.narrow_graphs import distance, float_layers, narrowed
from tests.open_workloads import symbol
from tunery.errors import TuneryError
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.graph import nodes
from tunery_compiler.graph.passes import optimise
from tunery_compiler.importing import _load
from tunery_compiler.kernels import micro
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.gemm import row_scales
from tunery_compiler.measuring.trial_data import TrialData, trial_function
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.reference import run_model
from tunery_compiler.workloads import Dense
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.samples import sized

BF16 = preset("x86-64-v4-bf16")
ROWS = {"rounds": "rows", "dtypes": DTypes(constants="int8")}
FOR_BYTES = [each for each in micro.MICROKERNELS if (each.right, each.sums) == ("int8", "int32")]


def products(path, inputs, target):
    """For each: the types of its input and its weights, and how it rounds that input."""
    graph = _load(source_of(path, inputs), target).graph
    optimise(graph, target)
    found = (kernel.workload for kernel in filter(None, map(nodes.kernel_of, graph)))
    return [(w.dtypes.inputs, w.dtypes.constants, w.rounds) for w in found if w.is_product]


@pytest.mark.parametrize(
    ("precisions", "opset", "kernels", "error"),
    [
        (["bfloat16"], 11, {("float32", "bfloat16", "bfloat16"): 6}, 0.005),
        (["int8"], 13, {("uint8", "int8", None): 6}, 0.02),
        (["int8_rows", "int8_rows", "float32"], 17, {("float32", "int8", "rows"): 3}, 0.015),
        (["int8_rows", "int8_rows", "float32"], 18, {("float32", "int8", "rows"): 3}, 0.015),
        (["int8_weights"], 17, {("float32", "int8", None): 3}, 0.01),
        (["bfloat16_weights"], 21, {("float32", "bfloat16", None): 3}, 0.003),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_narrowed_file_gets_narrow_kernels_that_compute_it(
    precisions, opset, kernels, error, tmp_path
):
    path, inputs = float_layers(tmp_path / "m.onnx", opset, "batch")
    file, _ = narrowed(path, inputs, tmp_path / "n.onnx", *precisions)
    found = products(file, inputs, BF16)
    assert {kind: found.count(kind) for kind in kernels} == kernels

    model = tunery.load(unverified_source(open_source(file, inputs), tmp_path / "out"))
    for batch in (2, 1, 5):
        feed = {name: np.resize(each, (batch, *each.shape[1:])) for name, each in inputs.items()}
        (exact,), (original,) = run_model(file, feed), run_model(path, feed)
        for name, actual in model.run(feed).items():
            assert distance(actual, exact[name]) < 1e-5, name
            assert distance(actual, original[name]) < error, name
        assert max(distance(exact[name], original[name]) for name in exact) > error / 10


def test_casts_to_bfloat16_and_back_round_as_it_does_on_any_cpu(tmp_path):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8 + 2**-20), 3.4e38, 0, np.inf, -np.inf, np.nan]
    values = np.append(np.float32(ties), np.uint32([0x7FFFFFFF, 0x7F800001]).view(np.float32))
    graph = Graph()
    x = graph.input("x", [3, 10], values=np.tile(values, 3))
    y = graph.Cast(graph.Cast(x, to=onnx.TensorProto.BFLOAT16), to=1, output="y")
    artifact = unverified(graph.save(tmp_path / "m.onnx", y), graph.values, tmp_path / "out")
    with np.errstate(invalid="ignore"):
        expected = graph.values["x"].astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(tunery.load(artifact).run(graph.values)["y"], expected)


def test_without_the_instruction_bfloat16_runs_on_float32_kernels(tmp_path):
    path, inputs = float_layers(tmp_path / "m.onnx")
    file, _ = narrowed(path, inputs, tmp_path / "n.onnx", "bfloat16")
    assert {rounds for *_, rounds in products(file, inputs, preset("x86-64-v4-vnni"))} == {None}


@pytest.mark.parametrize("change", [253.0, 255.0])
def test_rows_that_are_rounded_in_another_way_get_no_such_kernel(change, tmp_path):
    path, inputs = float_layers(tmp_path / "m.onnx")
    model = onnx.load(narrowed(path, inputs, tmp_path / "n.onnx", "int8_rows", "float32")[0])
    for each in model.graph.initializer:
        if not each.dims and onnx.numpy_helper.to_array(each) == 254:
            each.CopyFrom(onnx.numpy_helper.from_array(np.array(change, np.float32), each.name))
    onnx.save(model, path)
    assert {rounds for *_, rounds in products(path, inputs, HOST)} == {None}


@pytest.mark.parametrize("microkernel", FOR_BYTES, ids=lambda each: each.name)
def test_rows_are_right_on_every_microkernel_at_any_count(microkernel, tmp_path):
    draw, is_native = random.Random(microkernel.name), microkernel.runs_on(HOST)
    marks = {"few_large_weights": True} if microkernel.needs_small_weights else {}
    depth = 256 if marks else draw.choice([1, 7, 67, 130])
    work = Dense(rows=symbol("rows", 9), depth=depth, columns=draw.choice([5, 35]), **ROWS, **marks)
    with mock.patch.object(micro, "MICROKERNELS", [microkernel]):
        template = DenseTemplate(work, HOST if is_native else any_x86(draw, 1))
        assert template.microkernel.name == microkernel.name
    first = TrialData(sized(work, [1]))
    data = [first, *(TrialData(sized(work, [n]), weights=first.arrays.constants) for n in (9, 23))]
    calls = [(each.arrays, [len(each.expected[0])]) for each in data]

    candidate = Candidate(template, template.settings.sample(draw))
    for each, outputs in zip(data, outputs_within_guards(candidate, calls, tmp_path), strict=True):
        each.check(outputs[:1])


def test_a_row_keeps_its_scale_and_its_nan_to_itself(tmp_path):
    work = Dense(rows=8, depth=70, columns=9, **ROWS)
    data = TrialData(work)
    (rows, balance), (expected,) = data.arrays.inputs, data.expected
    factors = np.float32([0, 2**-60, 2**60, 1, 1, 1, 1, 1])[:, None]
    rows = rows * factors
    rows[3, 0], rows[4, 69], rows[5, 33] = np.nan, np.inf, -np.inf
    call = replace(data.arrays, inputs=(rows, balance)), []

    ((output, _),) = outputs_within_guards(Task(work, HOST, 1).default, [call], tmp_path)

    assert np.isnan(output[3:6]).all()
    for row in (0, 1, 2, 6, 7):
        wanted = expected[row] * factors[row]
        np.testing.assert_allclose(output[row], wanted, atol=1e-5 * np.abs(wanted).max())


def test_verification_catches_a_fault_in_a_narrow_kernel(tmp_path, monkeypatch):
    path, inputs = float_layers(tmp_path / "m.onnx")
    file, _ = narrowed(path, inputs, tmp_path / "n.onnx", "int8_rows", "bfloat16")
    build(file, inputs, tmp_path / "sound")
    monkeypatch.setattr(row_scales, "ROW_STEPS", 127)
    with pytest.raises(TuneryError, match="disagrees"):
        build(file, inputs, tmp_path / "coarse")


def test_the_bfloat16_loop_has_its_instruction_and_only_its_records_name_that():
    sizes = {"rows": 96, "depth": 256, "columns": 192}
    halves = Task(Dense(**sizes, rounds="bfloat16", dtypes=DTypes(constants="bfloat16")), BF16, 1)
    assembly = compile_kernel(trial_function(halves.default), BF16).inspect_source("asm")
    assert "vdpbf16ps" in assembly and "call\ttunery_dpbf16ps" not in assembly.replace(
        "callq", "call"
    )
    assert halves.default.template.cpu_features == ("avx512_bf16",)
    assert halves.subject.target["extensions"] == ["avx512_bf16"]
    assert Task(Dense(**sizes, **ROWS), BF16, 1).subject.target["extensions"] == ["avx512_vnni"]
    assert "extensions" not in Task(Dense(**sizes), BF16, 1).subject.target
