"""What real jobs take from the artifact cache, and what makes an artifact leave it."""

import io
import tarfile
import threading

import numpy as np
import pytest

from tests.api.calls import client_of, upload
from tests.graphs import Graph
from tests.stored import HOST
from tests.uploads import npz
from tunery_worker.running import run_job

# Python runs this in the compiler child. Artifacts go wrong above 100, where no generated input is.
FAULTS = """
import sys
if "tunery_worker.child" in sys.orig_argv:
    from tunery.errors import TuneryError
    from tunery import CompiledModel
    def run(self, inputs, right=CompiledModel.run):
        if inputs["x"].max() > 1000:
            raise TuneryError("run_failed", "The model failed.")
        return {name: y.clip(max=100) for name, y in right(self, inputs).items()}
    CompiledModel.run = run
"""
RIGHT, WRONG, REFUSED = 1, 500, 5000


class Service:
    """Its model is one Relu."""

    def __init__(self, store, folder):
        self.store, self.api = store, client_of(store, "p")
        store.workers.register("worker", HOST, 3600)
        graph = Graph()
        path = graph.save(folder / "m.onnx", graph.Relu(graph.input("x", [2, 3]), output="y"))
        self._model = upload(self.api, path).json["id"]

    def submit(self, x=None, y=None, **fields):
        request = {"model": self._model, "threads": 1, **fields}
        if x is not None:
            parts = {"inputs": part(x=x)} | ({} if y is None else {"outputs": part(y=y)})
            request["samples"] = self.api.post("/v1/samples", data=parts).json["id"]
        return self.api.post("/v1/jobs", json=request).json

    def run(self, *samples, **fields):
        job = self.submit(*samples, **fields)
        run_job(self.store, HOST, job["id"], threading.Event())
        return self.api.get(f"/v1/jobs/{job['id']}").json

    def files(self, job):
        listed = self.api.get(f"/v1/jobs/{job['id']}/artifacts").json["artifacts"]
        return {file["name"]: self.api.get(file["url"]).data for file in listed}


def part(**values):
    arrays = {name: np.full((2, 3), value, np.float32) for name, value in values.items()}
    return io.BytesIO(npz(**arrays)), "arrays.npz"


@pytest.fixture
def service(store, tmp_path, monkeypatch):
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(hooks))
    return Service(store, tmp_path)


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param([WRONG], id="against onnxruntime"),
        pytest.param([WRONG, WRONG], id="against both"),
        pytest.param([REFUSED], id="no answer"),
    ],
)
def test_an_artifact_that_fails_against_onnxruntime_leaves_the_cache(service, samples):
    first = service.run()
    failed = service.run(*samples)

    assert (failed["state"], failed["cache"]) == ("failed", "hit")
    assert "left the cache" in service.api.get(f"/v1/jobs/{failed['id']}/logs").text
    assert service.submit()["cache"] == "miss"
    assert "model.so" in service.files(first)


def test_one_that_only_disagrees_with_a_users_outputs_stays(service):
    service.run()
    failed = service.run(RIGHT, 2 * RIGHT)

    assert failed["error"]["code"] == "verification_failed"
    assert failed["verification"]["status"] == "failed"
    assert failed["verification"]["reference"] == "sample outputs"
    assert service.submit()["state"] == "succeeded"


def test_a_hit_shows_no_other_jobs_samples(service):
    first, second = service.run(RIGHT, RIGHT), service.run()

    assert (second["state"], second["cache"]) == ("succeeded", "hit")
    assert [job["verification"]["inputs"] for job in (first, second)] == ["samples", "generated"]
    theirs, own = service.files(first), service.files(second)
    assert own["model.so"] == theirs["model.so"]
    with tarfile.open(fileobj=io.BytesIO(own["bundle.tar.gz"])) as bundle:
        for name in ("manifest.json", "report.html"):
            assert b"sample outputs" in theirs[name] and b"sample outputs" not in own[name]
            assert bundle.extractfile(name).read() == own[name]
    for samples, job in (([RIGHT, RIGHT], first), ([], second)):  # The API answers both now.
        assert service.submit(*samples)["verification"] == job["verification"]
