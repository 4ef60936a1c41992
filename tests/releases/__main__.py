"""Saves what a user of this version would have stored, for every later version to open."""

import contextlib
import json
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx
import numpy as np

from benchmarks.service import running_service
from tests.commands import tunery_command
from tests.graphs import run_onnxruntime, small_cnn
from tunery import Client, JobRequest

# Records name their machine.
RENAMED = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname worker && exec "$@"', "sh"]
# TVM's own files are large, and not ours to keep here. So the bundles get an empty runtime.
WITHOUT_TVM = "import tunery.runtimes; tunery.runtimes._installed = lambda: {'lib/none': EMPTY}"
KEPT = ["tunery.db", "blobs", "records.jsonl", "bundle", "x.npz", "y.npz", "answers.json"]


def use(client, folder):
    """Leaves a job in each state that lasts, and one of each kind of upload. Returns routes."""
    path, inputs = small_cnn(folder / "m.onnx")
    np.savez(folder / "x.npz", **inputs)
    np.savez(folder / "y.npz", **run_onnxruntime(path, inputs))
    np.savez(folder / "wrong.npz", logits=np.ones((1, 10), np.float32))
    model = client.upload_model(path).id
    right, wrong = (
        client.upload_samples(folder / "x.npz", folder / name).id for name in ("y.npz", "wrong.npz")
    )

    def run(**fields):
        return client.wait(client.submit(JobRequest(model=model, threads=1, **fields)).id)

    jobs = [run(samples=samples, tuning={"trials": 8}) for samples in (right, right, wrong)]
    jobs.append(run(target="x86-64-v3"))  # So that the bundle runs on most machines.
    jobs.append(client.cancel(client.submit(JobRequest(model=model, force=True)).id))
    states = ["succeeded", "succeeded", "failed", "succeeded", "cancelled"]
    assert [job.state for job in jobs] == states
    client.download(jobs[3].id, folder / "bundle")
    with (folder / "records.jsonl").open("wb") as file:
        client.export_records(file)
    client.upload_pin(folder / "records.jsonl")
    client.import_records(folder / "records.jsonl", pool=True)
    lists = ["jobs", "models", "samples", "pins", "records", "records?pool=true"]
    lists += [f"jobs/{job.id}/logs" for job in jobs]
    lists += [f"jobs/{job.id}/artifacts" for job in jobs if job.state == "succeeded"]
    return model, [f"/v1/{name}" for name in lists]


def save(folder):
    token = tunery_command(folder, "tokens", "create", "--project=vision", "--role=operator")
    token = token.stdout.strip()
    (empty := folder / "empty").touch()
    (folder / "sitecustomize.py").write_text(WITHOUT_TVM.replace("EMPTY", repr(str(empty))))
    with (
        running_service(folder, {"PYTHONPATH": str(folder)}, wrapper=RENAMED) as service,
        Client(service.url, token=token) as client,
    ):
        model, routes = use(client, folder)
    with running_service(folder, workers=0) as service, Client(service.url, token=token) as client:
        client.submit(JobRequest(model=model, target="x86-64-v4"))  # It stays queued.
        headers = {"Authorization": f"Bearer {token}"}
        answers = {
            route: httpx.get(service.url + route, headers=headers).json() for route in routes
        }
    for answer in answers.values():
        for artifact in answer.get("artifacts", []):
            del artifact["url"]
    (folder / "answers.json").write_text(json.dumps({"token": token, "routes": answers}, indent=1))
    (folder / "blobs/signing.key").unlink()
    with contextlib.closing(sqlite3.connect(folder / "tunery.db")) as database:
        database.execute("VACUUM")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            for name in KEPT:
                archive.add(Path(scratch, name), name, filter=anonymous)
