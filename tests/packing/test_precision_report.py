"""What the report and the bundle make of a search for precisions."""

import math
import re
import tarfile

import pytest

from tests.calibration_data import accuracy
from tests.compiling import Notebook, packed, source_of
from tests.graphs import Graph
from tests.packing.test_report import text_of
from tunery.documents.manifest import BUNDLE, NARROWED, REPORT
from tunery_common.hardware import detect_hardware
from tunery_compiler.building.manifest import ManifestWriter, read_manifest
from tunery_compiler.packing.charts import plan_chart
from tunery_compiler.packing.pack import pack

MARKUP = "</title><script>alert(1)</script>{{7*7}}"


def test_the_report_has_the_search_in_words_and_the_bundle_has_no_narrowed_model(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Relu(graph.input("x", [2, 4])))
    folder = packed(source_of(path, graph.values), tmp_path / "out", Notebook())
    assert "Accuracy" not in text_of(folder)
    writer = ManifestWriter(folder, read_manifest(folder))
    path.rename(folder / NARROWED)
    writer.add_file(NARROWED)

    writer.manifest.accuracy = accuracy(MARKUP, cut_short_at_s=30)
    pack(writer, detect_hardware(), {})

    page, text = (folder / REPORT).read_text(), text_of(folder)
    for words in (
        "0.031, within the limit of 0.05, on 4 held-out inputs",
        "y values 0.028 0.031",
        f"{MARKUP} MatMul int8 with a run-time scale per row",
        "head Gemm float32, as requested",
        "budget of 30 s cut the search short",
        "ONNX Runtime runs the model as it was uploaded",
    ):
        assert words in text
    assert "<script" not in page and page.count("<circle") == 4
    assert re.findall(r'class="chosen"><title>Chosen: ([\d.]+) ms', page) == ["2.00"]
    with tarfile.open(folder / BUNDLE) as bundle:
        assert REPORT in bundle.getnames() and NARROWED not in bundle.getnames()

    unchanged = {"error": 0, "plans": [], "layers": [], "outputs": [], "held_out_inputs": 0}
    writer.manifest.accuracy = accuracy(**unchanged, float32_reason="It has no layer to narrow.")
    pack(writer, detect_hardware(), None)
    assert "All layers are in float32. It has no layer to narrow." in text_of(folder)


@pytest.mark.parametrize("limit", [1e-6, 0.01, 0.05, 0.999])
@pytest.mark.parametrize(
    "errors", [[0], [0, 0, 0.02], [0, 3e-8, 2e-4, 0.03, 40], [0, 1e-300, math.inf]]
)
def test_plans_lie_in_the_order_of_their_errors_and_on_their_side_of_the_limit(errors, limit):
    plans = [{"layers": {}, "ms": 10.0**-n, "error": error} for n, error in enumerate(errors)]
    chart = plan_chart(accuracy(plans=plans, limit=limit))
    xs = [x for x, _, _ in chart.points]
    assert xs == sorted(xs) and len(set(xs)) == len(set(errors))
    for x, y, plan in chart.points:
        assert chart.left < x <= chart.right and chart.top <= y <= chart.bottom
        assert (x < chart.limit_at) == (plan.error < limit)
    assert 3 <= len(chart.x_ticks) <= 8
