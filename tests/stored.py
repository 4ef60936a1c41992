"""Made-up uploads, jobs and builds, for tests that need no compiler."""

import os
import uuid
from pathlib import Path

import boto3

from tunery.documents import (
    Calibration,
    JobRequest,
    Model,
    Pin,
    TensorSpec,
    TuningSummary,
    Verification,
)
from tunery.documents.releases import Actor
from tunery_common.hardware import detect_hardware
from tunery_common.versions import compiler_version
from tunery_storage.blobs import FolderBlobs
from tunery_storage.builds import Build, build_key
from tunery_storage.job_rows import Origin
from tunery_storage.workers import Host

HARDWARE = detect_hardware()
HOST = Host(hardware=HARDWARE, compiler=compiler_version())
CI = Actor(name="ci", token="0123")


def put(store, content):
    path = store.settings.home / uuid.uuid4().hex
    path.write_bytes(content)
    blob = store.files.put(path)
    path.unlink()
    return blob


def add_model(store, project="p", name="m", content=None, shape=None):
    inputs = [TensorSpec(name="x", dtype="float32", shape=shape)] if shape else []
    files = {"model": put(store, content)} if content else {}
    store.models.add(project, Model(id=name, format="onnx", inputs=inputs, outputs=[]), files)
    return files.get("model")


def new_job(store, request=None, project="p", queue="q", hardware=None):
    request = request or JobRequest(model="m")
    add_model(store, project, request.model)
    if request.pin:
        store.pins.add(project, Pin(id=request.pin, records=0), {})
    if request.calibration:
        store.calibrations.add(project, Calibration(id=request.calibration, sets=8, inputs=[]), {})
    return store.jobs.create(
        project, request, [[]], hardware, queue, origin=Origin(submitted_by=CI)
    ).id


def build_of(store, content, request=None, name="model.so"):
    """What `request` hits, on a service whose worker is `HOST`."""
    return Build(
        key=build_key(request or JobRequest(model="m"), [[]], HARDWARE, HOST.compiler),
        lookups=[],
        samples=None,
        files={name: put(store, content)},
        verification=Verification(status="passed"),
        latency_ms=1,
    )


def running_job(store, project="p", target="host", **fields):
    """Its lease. Any other target than `host` is one of the operator's."""
    hardware = None if target == "host" else HARDWARE.model_copy(update={"label": target})
    request = JobRequest(model="m", target=target, **fields)
    return store.leases.claim(new_job(store, request, project, hardware=hardware), HARDWARE)


def succeeded_job(store, content, project="p", name="model.so", **fields):
    lease = running_job(store, project, **fields)
    lease.publish(build := build_of(store, content, name=name), TuningSummary())
    return lease.job.id, build


def overwrite(store, blob, content):
    """Behind the service's back. None removes it."""
    if content is None:
        store.blobs.delete(blob)
    elif isinstance(store.blobs, FolderBlobs):
        path = store.blobs.path(blob.sha256)
        written = path.stat()
        while path.stat().st_ctime_ns == written.st_ctime_ns:  # That clock ticks coarsely.
            path.write_bytes(content)
            os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    else:
        write_object(store, f"{blob.sha256[:2]}/{blob.sha256}", content)


def write_object(store, name, content):
    """Any file below the storage's root. None removes it, and gives what it held."""
    if isinstance(store.blobs, FolderBlobs):
        path = Path(store.settings.storage_url, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            return path.write_bytes(content)
        held = path.read_bytes()
        path.unlink()
        return held
    bucket, _, prefix = store.settings.storage_url.removeprefix("s3://").partition("/")
    client = boto3.client("s3", endpoint_url=store.settings.s3_endpoint)
    place = {"Bucket": bucket, "Key": f"{prefix}/{name}"}
    if content is not None:
        return client.put_object(**place, Body=content)
    held = client.get_object(**place)["Body"].read()
    client.delete_object(**place)
    return held
