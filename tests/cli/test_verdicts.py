"""What the command and the pages say of verification."""

import numpy as np
import pytest

from tests.api.calls import client_of
from tests.commands import tunery_command
from tests.graphs import Graph, run_onnxruntime
from tests.stored import HARDWARE, build_of, new_job
from tunery.documents import Job, TuningSummary, Verification
from tunery_cli.summaries import summary


@pytest.fixture
def compiled(tmp_path):
    def run(graph, outputs, *more):
        np.savez(tmp_path / "x.npz", **graph.values)
        path = graph.save(tmp_path / "m.onnx", *outputs)
        options = ["-o", tmp_path / "out", "--trials=0", "--sample-inputs", tmp_path / "x.npz"]
        return tunery_command(tmp_path / "home", "compile", path, *options, *more)

    return run


def test_zeroed_scores_beside_boxes_and_negated_logits_beside_a_mask_fail(compiled, tmp_path):
    g = Graph()
    x = g.input("x", [1, 4, 50])
    scores = g.Sigmoid(g.Sub(x, 3.0))
    g.Concat(g.Mul(g.Sigmoid(x), 640.0), scores, axis=1, output="found")
    g.Where(g.random.random(50) < 0.3, x, -1e9, output="logits")
    right = run_onnxruntime(g.save(tmp_path / "m.onnx", "found", "logits"), g.values)
    right["found"][:, 4:] = 0
    right["logits"][right["logits"] > -1e9] *= -1
    np.savez(tmp_path / "y.npz", **right)

    done = compiled(g, ["found", "logits"], "--sample-outputs", tmp_path / "y.npz")

    assert done.returncode == 1 and not (tmp_path / "out").exists()
    for words in ("'found' is off", "'logits' is off", "agrees with ONNX Runtime"):
        assert words in done.stderr


def test_a_job_that_compared_nothing_does_not_clear_the_gate(compiled, tmp_path):
    g = Graph()
    x = g.input("x", [10])
    outputs = [g.Compress(x, g.Greater(x, 99.0), output=name) for name in ("boxes", "scores")]

    done = compiled(g, outputs, "--require-verified", "--json")
    check = Job.model_validate_json(done.stdout).verification
    assert (done.returncode, check.status, check.empty_outputs) == (3, "not_run", outputs)
    said = "no value was compared, since outputs 'boxes', 'scores' are empty"
    assert said in done.stderr and not (tmp_path / "out").exists()

    done = compiled(g, outputs)
    assert done.returncode == 0 and said in done.stdout
    assert "Nothing compared" in (tmp_path / "out" / "report.html").read_text()


def test_the_summary_explains_an_error_that_the_models_own_rounding_allows(store):
    lease = store.leases.claim(new_job(store), HARDWARE)
    check = Verification(status="passed", reference="it", max_error=0.067, rounding_spread=0.1)
    lease.publish(build_of(store, b"").model_copy(update={"verification": check}), TuningSummary())
    said = summary(store.jobs.get("p", lease.job.id).public())
    assert "error 6.7e-02 (rounding alone moves the reference by 1.0e-01)" in said


def test_the_jobs_page_names_empty_outputs_as_text(store):
    lease = store.leases.claim(new_job(store, project="default"), HARDWARE)
    check = Verification(reference="onnxruntime", empty_outputs=["<boxes>"])
    build = build_of(store, b"code").model_copy(update={"verification": check})
    lease.publish(build, TuningSummary())
    page = client_of(store).get(f"/jobs/{lease.job.id}").text
    assert "Nothing compared" in page and "&lt;boxes&gt;" in page and "Passed" not in page


def test_a_model_that_breaks_the_optimiser_compiles_but_is_not_raced(compiled, tmp_path):
    g = Graph()
    y = g.Clip(g.Relu(g.input("x", [9], "float64")), np.array(-1.0), np.array(0.5))
    assert compiled(g, [y], "--require-verified").returncode == 0

    done = tunery_command(tmp_path / "home", "bench", tmp_path / "out", tmp_path / "m.onnx")

    assert done.returncode == 2 and "only with its optimiser off" in done.stderr
