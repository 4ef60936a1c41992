"""The manual's tuner and template, installed with pip."""

import json
import subprocess
import sys
import tomllib
import zipfile

import pytest

import tunery
from benchmarks.service import running_service
from tests.commands import tunery_command
from tests.compiling import HOST, Notebook
from tests.documents import example
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.open_workloads import symbol
from tests.tuning import SMALL, SimulatedMachine, tune
from tunery import Client, JobRequest, TuneryError
from tunery_common.versions import compiler_version
from tunery_compiler.kernels import plugins
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads.dtypes import DTypes

SOURCE = "\n".join([example("extending.md#a-tuner"), example("extending.md#a-template")])
SETTINGS = tomllib.loads(example("extending.md#your-own-tuners-and-templates"))


def package_files(source):
    points = "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in named.items())
        for group, named in SETTINGS["project"]["entry-points"].items()
    )
    about = {
        "METADATA": "Metadata-Version: 2.1\nName: my-plugin\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": points,
        "RECORD": "",
    }
    return {"my_plugin.py": source} | {f"my_plugin-1.dist-info/{n}": t for n, t in about.items()}


def installed_with_pip(folder):
    wheel = folder / "my_plugin-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in package_files(SOURCE).items():
            archive.writestr(name, text)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", folder / "site", wheel], check=True)
    return {"PYTHONPATH": str(folder / "site")}


def test_an_installed_tuner_and_template_serve_jobs_and_can_be_removed(tmp_path):
    graph, home, out = Graph(), tmp_path / "home", tmp_path / "out"
    y = graph.Gemm(graph.input("x", [24, 32]), graph.weights(32, 40), graph.weights(40))
    path = graph.save(tmp_path / "m.onnx", graph.Tanh(y))
    with running_service(home, installed_with_pip(tmp_path)) as service, Client(service.url) as api:
        tuning = {"tuner": "backwards", "trials": 4}
        request = JobRequest(model=api.upload_model(path).id, tuning=tuning)
        assert api.wait(api.submit(request).id).state == "succeeded"
        with (tmp_path / "all.jsonl").open("wb") as file:
            api.export_records(file, operator="dense")
        lines = list(map(json.loads, (tmp_path / "all.jsonl").open()))
        theirs = [line for line in lines if line["template"] == "striped_dense"]
        assert [(line["tuner"], line["status"]) for line in theirs] == [("backwards", "ok")] * 3

        (tmp_path / "won.jsonl").write_text(json.dumps(theirs[0] | {"seconds": 1e-9}))
        api.import_records(tmp_path / "won.jsonl")
        api.prune_records(operator="plan", keep=0)
        api.download(api.wait(api.submit(request).id).id, out)
    assert "striped_dense" in (out / "records.jsonl").read_text()
    assert_matches_onnxruntime(tunery.load(out).run(graph.values), path, graph.values)

    without = [
        tunery_command(home, "compile", path, "-o", out, "--trials=4", "--json") for _ in "12"
    ]
    jobs = [json.loads(done.stdout) for done in without]
    assert [(job["cache"], job["tuning"]["trials"]) for job in jobs] == [("miss", 0), ("hit", 0)]
    assert '"template":"dense"' in (out / "records.jsonl").read_text()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Into this process, until the test ends."""

    def forget():
        plugins._installed.cache_clear()
        compiler_version.cache_clear()
        sys.modules.pop("my_plugin", None)

    def install(source):
        for name, text in package_files(source).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        forget()
        return Task(SMALL.workload, HOST, 1)

    yield install
    forget()


OWN_LAYOUT = """
from tvm import te

def define(self, knobs):
    work = self.workload
    x, w = te.placeholder((work.rows, work.depth)), te.placeholder((work.columns, work.depth))
    k = te.reduce_axis((0, work.depth))
    return [x, w, te.compute(work.output_shape, lambda r, c: te.sum(x[r, k] * w[c, k], k), "dense")]

StripedDense.define = define
StripedDense.pack = lambda self, weights, knobs: weights.T
"""


def test_a_template_may_bring_its_own_layout_and_changes_no_key_or_default(install):
    key, default, compiler = SMALL.key, SMALL.default, compiler_version()
    task = install(SOURCE + OWN_LAYOUT)
    data = TrialData(task.workload)

    CheckedKernel(Candidate(task.templates[-1], {"width": 8}), data)

    assert data.arrays.outputs[0] == pytest.approx(data.expected[0], abs=1e-4)
    assert (task.key, task.default) == (key, default) and compiler_version() != compiler


WATCHING = """
seen = []
BackwardsTuner.learn = lambda self, past: seen.extend(r.candidate.template.workload for r in past)
"""


def test_plugins_are_offered_only_float32_workloads(install):
    plain = install(SOURCE + WATCHING)
    narrow = Task(plain.workload.model_copy(update={"dtypes": DTypes.all("float16")}), HOST, 1)
    notebook = Notebook()

    for _ in range(2):  # The second job finds records of both.
        tune(
            [plain, narrow], notebook, SimulatedMachine(lambda _: 1e4), tuner="backwards", trials=12
        )

    assert [[t.name for t in task.templates] for task in (plain, narrow)] == [
        ["dense", "striped_dense"],
        ["dense"],
    ]
    tuners = {(record.key, record.tuner) for record in notebook.records}
    assert tuners == {(plain.key, "backwards"), (narrow.key, "xgb")}
    assert set(sys.modules["my_plugin"].seen) == {plain.workload}


def test_a_template_is_offered_no_size_that_only_a_run_shows(install):
    task = install(SOURCE)
    open_rows = task.workload.model_copy(update={"rows": symbol("rows", 8)})
    assert plugins.plugin_templates(task.workload, HOST, taken=())
    assert not plugins.plugin_templates(open_rows, HOST, taken=())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("import absent", "does not load: No module named 'absent'"),
        ("StripedDense = int", "no subclass"),
        ("StripedDense.name = 'dense'", "`name` of its own"),
        ("del StripedDense.version", "whole `version`"),
        ("StripedDense.space = lambda self: [{'width': 'wide'}]", "whole numbers"),
        ("StripedDense.space = lambda self: 1 / 0", "division by zero"),
    ],
)
def test_a_faulty_template_is_named(install, fault, words):
    task = install(f"{SOURCE}\n{fault}")
    with pytest.raises(TuneryError, match=f"'striped_dense'.*{words}"):
        assert task.candidates
