"""HTTP, a Celery worker and signed URLs, embedded and on PostgreSQL, Redis and MinIO."""

import hashlib
import io
import tarfile
import time

import httpx
import numpy as np
import pytest

import tunery
from benchmarks.service import running_service
from tests.graphs import SMALL_CNN_KERNELS, assert_matches_onnxruntime, small_cnn

ARTIFACTS = {"model.so", "model.params", "graph.json", "manifest.json", "records.jsonl"}
ARTIFACTS |= {"report.html", "bundle.tar.gz"}


def post_file(http, route, **parts):
    files = {part: (path.name, path.read_bytes()) for part, path in parts.items()}
    return http.post(route, files=files).raise_for_status().json()["id"]


def finish(http, request):
    job = http.post("/v1/jobs", json=request).raise_for_status().json()
    while job["state"] in ("queued", "running"):
        time.sleep(0.1)
        job = http.get(f"/v1/jobs/{job['id']}").json()
    assert job["state"] == "succeeded", job["error"]
    return job


def artifacts(http, job):
    return {a["name"]: a for a in http.get(f"/v1/jobs/{job['id']}/artifacts").json()["artifacts"]}


@pytest.fixture(params=[(), ("postgres", "redis", "minio")], ids=["embedded", "servers"])
def settings(request):
    servers = map(request.getfixturevalue, request.param)
    return {name: value for server in servers for name, value in server.new_settings().items()}


def test_upload_tune_download_run_and_never_tune_again(settings, tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    home, folder = tmp_path / "home", tmp_path / "out"
    folder.mkdir()

    with (
        running_service(home, settings) as service,
        httpx.Client(base_url=service.url) as http,
    ):
        request = {"model": post_file(http, "/v1/models", file=path), "tuning": {"trials": 6}}
        job = finish(http, request)
        tuning = job["tuning"]
        assert (job["cache"], job["verification"]["status"]) == ("miss", "passed")
        assert (tuning["kernels"], tuning["trials"], tuning["reused"]) == (SMALL_CNN_KERNELS, 6, 0)
        assert tuning["tuned"] + tuning["default"] == SMALL_CNN_KERNELS and job["latency_ms"] > 0

        files = artifacts(http, job)
        assert files.keys() == ARTIFACTS
        for name, artifact in files.items():
            assert artifact["url"].startswith(settings.get("TUNERY_S3_ENDPOINT", service.url))
            content = httpx.get(artifact["url"]).raise_for_status().content
            assert hashlib.sha256(content).hexdigest() == artifact["sha256"]
            (folder / name).write_bytes(content)
        assert_matches_onnxruntime(tunery.load(folder).run(inputs), path, inputs)

        np.savez(tmp_path / "x.npz", **inputs)
        samples = post_file(http, "/v1/samples", inputs=tmp_path / "x.npz")
        checked = finish(http, request | {"samples": samples})
        assert (checked["cache"], checked["verification"]["inputs"]) == ("hit", "samples")
        assert artifacts(http, checked)["model.so"]["sha256"] == files["model.so"]["sha256"]
        assert (checked["latency_ms"], checked["speed"]) == (job["latency_ms"], job["speed"])
        bundle = httpx.get(artifacts(http, checked)["bundle.tar.gz"]["url"]).content
        with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
            assert b"your samples" in archive.extractfile("report.html").read()

        new_weights = post_file(http, "/v1/models", file=small_cnn(tmp_path / "n.onnx", seed=1)[0])
        retrained = finish(http, request | {"model": new_weights})
        assert (retrained["cache"], retrained["tuning"]["trials"]) == ("miss", 0)
        assert retrained["tuning"]["reused"] == SMALL_CNN_KERNELS

    # The API alone, restarted: a hit needs no worker.
    with running_service(home, settings, workers=0) as service:
        hit = httpx.post(f"{service.url}/v1/jobs", json=request).json()
    assert (hit["state"], hit["cache"]) == ("succeeded", "hit")
    assert (hit["tuning"]["trials"], hit["tuning"]["seconds"]) == (0, 0)
