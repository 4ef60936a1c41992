"""A job's race, and the report of it. No test here expects any speed."""

import json
import os
import random
import re
import signal
import time
from dataclasses import replace
from datetime import UTC, datetime
from html import unescape

import pytest

from tests.compiling import HOST, Notebook, packed, source_of
from tests.devices import preset
from tests.graphs import Graph, small_cnn
from tests.sized_models import BATCH, LENGTH, sized_source, text_model
from tunery.arrays import write_npz
from tunery.documents import Speed
from tunery.documents.manifest import CurvePoint
from tunery.documents.manifest import Graph as GraphFile
from tunery_common.cores import Cores
from tunery_common.settings import lock_dir
from tunery_compiler import pipeline
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.measuring import artifact_race, racing
from tunery_compiler.measuring.artifact_race import slower_than_peer
from tunery_compiler.measuring.executor import LocalExecutor
from tunery_compiler.packing import charts
from tunery_compiler.packing.pack import PackOptions
from tunery_compiler.packing.report import ReportedJob, render_report
from tunery_compiler.tuning import driver
from tunery_compiler.tuning.curve import Curve
from tunery_compiler.tuning.tasks import Task


@pytest.fixture
def layer(tmp_path):
    graph = Graph()
    y = graph.MatMul(graph.input("x", [24, 32]), graph.weights(32, 40))
    return source_of(graph.save(tmp_path / "m.onnx", y), graph.values)


def text_of(folder):
    page = re.sub(r"<style>.*</style>", "", (folder / "report.html").read_text(), flags=re.DOTALL)
    return " ".join(unescape(re.sub(r"<.*?>", " ", page)).split())


def test_it_has_every_kernel_with_its_nodes_and_arithmetic_and_needs_no_other_file(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(driver, "_COMPARING_S", 0)
    source = source_of(*small_cnn(tmp_path / "m.onnx"))

    folder = packed(source, tmp_path / "out", Notebook(), trials=4)

    manifest, text = read_manifest(folder), text_of(folder)
    kernels = {
        kernel.workload.split()[0]: kernel
        for kernel in manifest.findings.kernels
        if kernel.workload
    }
    operations = sorted(kernel.operations or 0 for kernel in manifest.findings.kernels)
    assert operations[-3:] == [2 * 16 * 10, 2 * 144 * 27 * 16, 2 * 144 * 144 * 16]
    assert kernels["average_pool"].operations is None and all(k.ms for k in kernels.values())
    assert all(name in text for name in ("Conv0, BatchNormalization1, Relu2", "Gemm8", "GFLOP/s"))
    assert f"{manifest.speed.speedup:.3g}"[:3] in text and "4 trials" in text and "Passed" in text
    assert [manifest.findings.curve[n].trials for n in (0, -1)] == [0, 4]
    page = (folder / "report.html").read_text()
    assert "<path" in page and not re.search(r"<script|src=|url\(|href=\"(?!data:)", page)

    graph, before = GraphFile.model_validate_json((folder / "graph.json").read_bytes()), time.time()
    linked, named = (
        render_report(manifest, graph, ReportedJob("abc", url))
        for url in ("https://h/jobs/abc", None)
    )
    assert '<a href="https://h/jobs/abc">Job abc</a>' in linked
    assert "Job abc" in named and "<a " not in named
    date = datetime.fromisoformat(re.search(r'<time datetime="(.*?)"', linked)[1])
    assert date.tzinfo == UTC and int(before) <= date.timestamp() <= time.time()


def test_the_untuned_build_is_raced_or_else_estimated_and_says_which(layer, tmp_path):
    notebook = Notebook()
    untuned = read_manifest(packed(layer, tmp_path / "untuned", notebook))
    assert untuned.findings.is_untuned and untuned.speed.untuned_ms == untuned.latency_ms
    (task,) = pipeline.import_source(layer, HOST).tasks
    other = next(each for each in task.candidates if each != task.default)

    notebook.add(task.record(other, status="ok", seconds=1.0, tuner="ga"))
    raced = read_manifest(packed(layer, tmp_path / "raced", notebook)).speed
    notebook.add(task.record(task.default, status="ok", seconds=3.0, tuner="ga"))
    estimated = read_manifest(packed(layer, tmp_path / "estimated", notebook)).speed

    assert raced.untuned_ms and raced.tuning_gain and not raced.untuned_is_estimate
    assert (estimated.tuning_gain, estimated.untuned_is_estimate) == (3, True)
    assert "Untuned build, estimated" in (text := text_of(tmp_path / "estimated"))
    assert (
        "1 reused" in text
        and "reused ga" in text
        and "estimated" not in text_of(tmp_path / "raced")
    )


def test_it_says_at_which_sizes_it_timed_and_verified_also_with_new_samples(tmp_path):
    path, inputs = text_model(tmp_path / "m.onnx")
    source = sized_source(path, inputs, ids=[BATCH, LENGTH], mask=[BATCH, LENGTH])
    text = text_of(folder := packed(source, tmp_path / "out", Notebook()))
    assert "ms at ids 1x16, mask 1x16" in text and "ids 1x64, mask 1x64" in text
    assert "int64[batch, length]" in text and "length , typically 16" in text

    write_npz(tmp_path / "x.npz", inputs)
    sampled, packing = replace(source, sample_inputs=tmp_path / "x.npz"), PackOptions("m", None, 1)
    pipeline.verify_again(sampled, HOST, folder, Cores(lock_dir()), Notebook(), packing)

    manifest = read_manifest(folder)
    shapes = [each["ids"] for each in manifest.verification.input_shapes]
    assert shapes[:2] == [[2, 5], [1, 1]] and manifest.speed.input_shapes["ids"] == [1, 16]


@pytest.mark.parametrize(
    ("generic_s", "latency_ms", "warns"), [(3, 10, True), (0.1, 10, False), (3, 0.1, False)]
)
def test_much_time_in_generic_kernels_is_a_warning_that_names_their_nodes(
    generic_s, latency_ms, warns, tmp_path, monkeypatch
):
    g = Graph()
    x = g.MatMul(g.input("x", [4, 8]), g.weights(8, 8), name="layer")
    path = g.save(tmp_path / "m.onnx", g.CumSum(x, 1, name="running total"))

    def race(_, race):
        calls = json.loads((race.artifact / "graph.json").read_text())["variants"][0]["calls"]
        seconds = {each["kernel"]: 1 if "layer" in each["nodes"] else generic_s for each in calls}
        times = {racing.TUNERY: [latency_ms / 1000], racing.ONNX_RUNTIME: [latency_ms / 2000]}
        return artifact_race.RaceResult(racing.Times(times), kernel_seconds=seconds)

    monkeypatch.setattr(LocalExecutor, "race", race)
    warning = read_manifest(packed(source_of(path, g.values), tmp_path, Notebook())).warnings[0]

    assert warning.startswith("ONNX Runtime is faster") and warning in text_of(tmp_path)
    assert ("75% of its time in generic kernels" in warning) == warns
    assert warning.endswith("the nodes CumSum 'running total'.") == warns


def refuse(*_):
    raise RuntimeError("It has no such operator.")


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        ((racing, "onnx_runtime", refuse), {}, "cannot run the model (It has no such operator.)"),
        (
            (artifact_race, "load", lambda _: os.kill(os.getpid(), signal.SIGKILL)),
            {},
            "the race failed",
        ),
        (None, {"memory_cap": 1}, "too little memory"),
        (None, {"target": preset("graviton")}, "has no device"),
    ],
)
def test_without_a_race_the_job_succeeds_claims_nothing_and_says_why(
    fault, options, words, layer, tmp_path, monkeypatch
):
    if fault:
        monkeypatch.setattr(*fault)
    manifest = read_manifest(packed(layer, tmp_path, Notebook(), **options))
    assert (manifest.speed.speedup, manifest.speed.onnxruntime_ms) == (None, None)
    assert (manifest.latency_ms is None) == ("target" in options)
    assert words in manifest.speed.not_compared and words in text_of(tmp_path)
    assert "There is no bundle" in text_of(tmp_path) and not (tmp_path / "bundle.tar.gz").exists()


def test_ratios_are_in_the_artifacts_favour_and_a_loss_is_said_plainly():
    seconds = {
        racing.TUNERY: [0.004, 0.008],
        racing.ONNX_RUNTIME: [0.002, 0.004],
        racing.UNTUNED: [0.012, 0.024],
    }
    result = artifact_race.RaceResult(racing.Times(seconds))
    assert result.speed == Speed(onnxruntime_ms=3, speedup=0.5, untuned_ms=18, tuning_gain=3)
    (warning,) = slower_than_peer(result.latency_ms, result.speed)
    assert warning.startswith("ONNX Runtime is faster on this model: 3 ms against 6 ms.")
    assert (
        slower_than_peer(3, Speed(onnxruntime_ms=3, speedup=1))
        == slower_than_peer(3, Speed())
        == []
    )


def test_a_ratio_is_that_of_the_times_beside_it_however_the_rounds_differ():
    seconds = {racing.TUNERY: [0.001, 0.002, 0.009], racing.ONNX_RUNTIME: [0.004, 0.008, 0.003]}
    result = artifact_race.RaceResult(racing.Times(seconds))
    assert (result.latency_ms, result.speed.onnxruntime_ms, result.speed.speedup) == (2, 4, 2)


def test_the_curve_falls_only_by_gains_and_weighs_calls():
    stored, twice, late = (
        Task(name, None, calls) for name, calls in zip("abc", (1, 2, 1), strict=True)
    )
    curve = Curve()
    curve.begin(stored, 0.100)
    for trials, step in enumerate(
        [(twice, None), (twice, 0.010), (twice, 0.005), (late, 0.001)], 1
    ):
        curve.note(trials, trials, *step)
    assert [(p.trials, round(p.kernels_ms)) for p in curve.points()] == [
        (0, 121),
        (3, 111),
        (4, 111),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_chart_encloses_its_curve_at_any_scale(seed):
    draw = random.Random(seed)
    scale, first = 10 ** draw.uniform(-4, 5), draw.randrange(1000)
    times = sorted(
        (scale * draw.choice([1, draw.random()]) for _ in range(draw.randint(2, 9))), reverse=True
    )
    chart = charts.tuning_chart(
        [CurvePoint(trials=first + n, seconds=n, kernels_ms=ms) for n, ms in enumerate(times)]
    )
    xs, ys = (map(float, re.findall(rf"{command}([-\d.]+)", chart.path)) for command in "HV")
    assert all(chart.left <= x <= chart.right for x in xs) and all(
        0 <= y <= chart.bottom for y in ys
    )
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 7
