"""Saves what a user of this version would have stored, for every later version to open."""

import base64
import contextlib
import json
import shutil
import socket
import sqlite3
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.service import running_service
from tests.calibration_data import dense_model
from tests.commands import tunery_command, wait_for
from tests.devices import ELF_MACHINES, Lab
from tests.emulator import emulated_gpu
from tests.graphs import Graph, run_onnxruntime, small_cnn
from tests.mxnet_models.cases import CASES
from tests.releases.models import open_rows
from tests.releases.records import save_library, write_records
from tunery import Client, JobRequest
from tunery_common import runtimes
from tunery_common.versions import ffi_version, tvm_version
from tunery_compiler import import_model

# Records name their machine.
RENAMED = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname worker && exec "$@"', "sh"]
# TVM's own files are large, and not ours to keep here. So the bundles get an empty runtime.
WITHOUT_TVM = f"import {runtimes.__name__} as r; r._installed = lambda: {{'lib/none': EMPTY}}"
KEPT = ["tunery.db", "broker.db", "blobs", "runtimes", "records.jsonl", "bundle", "x.npz", "y.npz"]
KEPT += ["answers.json", "library", "uploads", "downloads"]
PORTABLE = {"target": "x86-64-v3", "threads": 1}  # So that the artifacts run on most machines.
LIBRARIES = ["tvm/lib/libtvm_runtime.so", "tvm/lib/libtvm_runtime_cuda.so"]
LIBRARIES += ["tvm_ffi/lib/libtvm_ffi.so"]


def routes_of(jobs):
    lists = [
        "jobs",
        "models",
        "samples",
        "pins",
        "calibrations",
        "releases",
        "records?limit=1000",
        "records?pool=true",
    ]
    lists += [f"jobs/{job.id}/logs" for job in jobs]
    lists += [f"jobs/{job.id}/artifacts" for job in jobs if job.state == "succeeded"]
    return [f"/v1/{name}" for name in lists]


def use_one_model(client, folder):
    """Leaves a job in each state that lasts, real trials on each kind of target, and a release."""
    path, inputs = small_cnn(folder / "m.onnx")
    np.savez(folder / "x.npz", **inputs)
    np.savez(folder / "y.npz", **run_onnxruntime(path, inputs))
    np.savez(folder / "wrong.npz", logits=np.ones((1, 10), np.float32))
    model = client.upload_model(path).id
    right, wrong = (
        client.upload_samples(folder / "x.npz", folder / name).id for name in ("y.npz", "wrong.npz")
    )

    def run(**fields):
        return client.wait(client.submit(JobRequest(model=model, **{"threads": 1} | fields)).id)

    jobs = [run(samples=samples, tuning={"trials": 8}) for samples in (right, right, wrong)]
    jobs.append(run(**PORTABLE))
    jobs.append(client.cancel(client.submit(JobRequest(model=model, force=True)).id))
    jobs.append(run(force=True, tuning={"trials": 4, "tuner": "metaschedule", "ops": ["conv"]}))
    jobs.append(run(target="lab", tuning={"trials": 6, "tuner": "ga"}))
    jobs.append(run(target="cuda", threads=None, precision="float16", tuning={"trials": 6}))
    jobs.append(run(target="raspberry-pi-4"))
    states = ["succeeded", "succeeded", "failed", "succeeded", "cancelled", *["succeeded"] * 4]
    assert [job.state for job in jobs] == states, [job.error for job in jobs]
    jobs += [
        run(release="fraud", gates={"max_latency_ms": ms}, tuning={"trials": 0})
        for ms in (6e4, 1e-6)
    ]
    assert [job.release_version for job in jobs[-2:]] == [1, None]
    for promoted in ([jobs[0], jobs[3]], [jobs[1]], [jobs[6]]):
        client.promote("fraud", *(job.id for job in promoted))
    client.prune_release("fraud", keep=2)
    client.rollback("fraud", idempotency_key="incident-1")
    client.upload_model(shutil.copy(path, folder / "renamed.onnx"))
    client.download(jobs[3].id, folder / "bundle")
    with (folder / "records.jsonl").open("wb") as file:
        client.export_records(file)
    client.upload_pin(folder / "records.jsonl")
    client.import_records(folder / "records.jsonl", pool=True)
    of_release = [f"/v1/releases/fraud{part}" for part in ("", "@2", "@4", "/history")]
    return model, routes_of(jobs) + of_release


def use_other_models(client, folder):
    """Leaves each kind of upload and of request. Returns routes, and what a client would keep."""
    (uploads := folder / "uploads").mkdir()
    files, inputs = open_rows(uploads / "rows.onnx")
    rows = {"shapes": [{"x": list(each["x"].shape)} for each in inputs], **PORTABLE}
    write_records(import_model(files[0], **rows), folder / "rows.jsonl")
    client.import_records(folder / "rows.jsonl", folder / "library/layers-cuda-sm80.jsonl")
    rows["model"], mxnet, graph = client.upload_model(*files).id, CASES["gluon_recurrent"], Graph()
    with zipfile.ZipFile(uploads / "recurrent.zip", "w") as archive:
        for file in (mxnet.symbol, mxnet.params):
            archive.writestr(file.name, file.read_bytes())
    recurrent = {"model": client.upload_model(uploads / "recurrent.zip").id, **PORTABLE}
    recurrent["shapes"] = {name: list(array.shape) for name, array in mxnet.inputs.items()}
    recurrent["dtypes"] = {name: array.dtype.name for name, array in mxnet.inputs.items()}
    recurrent["samples"] = client.upload_samples(mxnet.samples["sample_inputs"]).id
    unknown = graph.Sparkle(graph.input("x", [2, 2]), domain="com.example")
    refused = graph.save(folder / "refused.onnx", unknown)

    def run(request, key=None):
        return client.wait(client.submit(JobRequest(**request), idempotency_key=key).id)

    def download(name, job, runs):
        client.download(job.id, folder / "downloads" / name)
        for number, (x, y) in enumerate(runs):
            np.savez(folder / f"downloads/{name}.x{number}.npz", **x)
            np.savez(folder / f"downloads/{name}.y{number}.npz", **y)

    jobs = [run(rows), run(recurrent), run({"model": client.upload_model(refused).id})]
    download("rows", jobs[0], [(x, run_onnxruntime(files[0], x)) for x in inputs])
    download("recurrent", jobs[1], [(mxnet.inputs, mxnet.expected)])
    pinned = rows | {"pin": client.upload_pin(folder / "downloads/rows/records.jsonl").id}
    jobs.append(run(pinned, "release-1"))
    jobs.append(run(rows | {"shapes": {"x": ["1..64", 24]}}))
    assert [job.state for job in jobs] == [*["succeeded"] * 2, "failed", *["succeeded"] * 2]
    download("open", jobs[4], [(x, run_onnxruntime(files[0], x)) for x in inputs])
    (searched := folder / "searched").mkdir()
    auto = {"model": client.upload_model(dense_model(searched)[0]).id, "precision": "auto"}
    auto["calibration"] = client.upload_calibration(searched / "inputs").id
    jobs.append(run(auto | PORTABLE | {"max_error": 0.05, "keep_float32": ["head"]}))
    assert jobs[-1].accuracy.error > 0
    client.delete_job(run(rows).id)
    client.delete_model(client.upload_model(small_cnn(folder / "deleted.onnx", seed=1)[0]).id)
    return routes_of(jobs), {
        "downloads": {"rows": jobs[0].id, "recurrent": jobs[1].id, "open": jobs[4].id},
        "uploads": {rows["model"]: [f.name for f in files], recurrent["model"]: ["recurrent.zip"]},
        "pinned": {"request": pinned, "key": "release-1", "job": jobs[3].id},
    }


def create_tokens(folder):
    def tokens(*arguments):
        done = tunery_command(folder, "tokens", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    revoked = tokens("create", "--project=speech", "--name=revoked")
    tokens("revoke", revoked)
    return {
        "revoked": revoked,
        "operator": tokens("create", "--project=vision", "--role=operator"),
        **{r: tokens("create", "--project=speech", f"--role={r}") for r in ("reader", "writer")},
    }


def fill_runtime(folder):
    """With stand-ins for TVM's libraries."""
    with zipfile.ZipFile(folder / "both.whl", "w") as wheel:
        wheel.writestr(f"apache_tvm-{tvm_version()}.dist-info/METADATA", "")
        wheel.writestr(f"apache_tvm_ffi-{ffi_version()}.dist-info/licenses/LICENSE", "")
        for name in LIBRARIES:
            wheel.writestr(name, bytes(18) + bytes([ELF_MACHINES["aarch64"]]))
    done = tunery_command(folder, "runtime", "raspberry-pi-4", "--wheel", folder / "both.whl")
    assert done.returncode == 0, done.stderr


def settings_for(folder, stack):
    """With a device, an emulated GPU, and a webhook's endpoint that takes no delivery."""
    for name in ("gpu", "lab", "site"):
        (folder / name).mkdir()
    (empty := folder / "site/empty").touch()
    (folder / "site/sitecustomize.py").write_text(WITHOUT_TVM.replace("EMPTY", repr(str(empty))))
    lab, closed = stack.enter_context(Lab(folder / "lab")), stack.enter_context(socket.socket())
    lab.device()
    closed.bind(("127.0.0.1", 0))
    url, secret = f"http://127.0.0.1:{closed.getsockname()[1]}", base64.b64encode(bytes(32))
    endpoint = f"[webhooks.releases]\nurl = '{url}'\nsecret = 'whsec_{secret.decode()}'\n"
    (folder / "webhooks.toml").write_text(endpoint)
    return emulated_gpu(folder / "gpu") | {
        "PYTHONPATH": str(folder / "site"),
        "TUNERY_TARGETS": str(lab.targets_file(cpu="x86-64-v3", model="Lab")),
        "TUNERY_WEBHOOKS": str(folder / "webhooks.toml"),
    }


def kill_during_a_job(service, client, model):
    job = client.submit(JobRequest(model=model, target="x86-64-v3", threads=2))
    wait_for(lambda: client.job(job.id).stage == "importing")
    server = psutil.Process(service.process.pid)
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def answers_to(routes, service, token):
    headers = {"Authorization": f"Bearer {token}"}
    answers = {route: httpx.get(service.url + route, headers=headers).json() for route in routes}
    artifacts = [each for answer in answers.values() for each in answer.get("artifacts", [])]
    links = {each.pop("url").removeprefix(service.url): each["sha256"] for each in artifacts}
    for answer in answers.values():
        for release in answer.get("releases", [answer]):
            for target in release.get("targets", []):
                del target["url"]  # It has this service's port.
    return {"token": token, "routes": answers, "links": links}


def save(folder):
    save_library(folder / "library")
    tokens = create_tokens(folder)
    fill_runtime(folder)
    with contextlib.ExitStack() as stack:
        service = running_service(folder, settings_for(folder, stack), wrapper=RENAMED)
        service = stack.enter_context(service)
        vision, speech = (
            stack.enter_context(Client(service.url, token=tokens[role]))
            for role in ("operator", "writer")
        )
        model, routes = use_one_model(vision, folder)
        other_routes, kept = use_other_models(speech, folder)
        kill_during_a_job(service, vision, model)
    with (
        running_service(folder, workers=0, wrapper=RENAMED) as service,
        Client(service.url, token=tokens["operator"]) as client,
    ):
        client.submit(JobRequest(model=model, target="x86-64-v4", release="fraud"))  # It waits.
        answers = answers_to(routes, service, tokens["operator"])
        answers["speech"] = answers_to(other_routes, service, tokens["reader"]) | kept
    answers |= {"tokens": tokens, "time": time.time()}
    (folder / "answers.json").write_text(json.dumps(answers, indent=1))
    for name in ("tunery.db", "broker.db"):
        with contextlib.closing(sqlite3.connect(folder / name)) as database:
            database.execute("VACUUM")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            for name in KEPT:
                archive.add(Path(scratch, name), name, filter=anonymous)
