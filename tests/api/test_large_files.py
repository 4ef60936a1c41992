"""Through a real server. `pytest -s` shows the memory that each transfer adds."""

import hashlib
import shutil
import socket
import time

import httpx
import numpy as np
import onnx
import psutil
import pytest

from benchmarks.memory import watching_memory
from benchmarks.service import running_service
from tests.graphs import Graph
from tunery import Client, InputError
from tunery.digests import FileDigest

MB = 10**6
MOST_ADDED = 100 * MB


def large_files(folder, size):
    graph = Graph()
    inline = graph.save(folder / "m.onnx", graph.Add(graph.input("x", [1]), graph.weights(1)))
    model, values = onnx.load(inline), np.zeros(size // 4, np.float32)
    model.graph.initializer[0].dims[0] = len(values)
    model.graph.initializer[0].raw_data = values.tobytes()
    onnx.save(model, inline)
    onnx.save(model, folder / "e.onnx", save_as_external_data=True, location="e.data")
    np.savez(folder / "x.npz", x=values)


@pytest.mark.parametrize(
    ("size", "storage_settings"),
    [
        (120 * MB, "folder"),
        *(pytest.param(2000 * MB, kind, marks=pytest.mark.exhaustive) for kind in ("folder", "s3")),
    ],
    indirect=["storage_settings"],
)
def test_no_file_is_held_in_memory(size, open_store, storage_settings, tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # Or pytest keeps gigabytes.
    large_files(tmp_path, size)
    store, blob = open_store(**storage_settings), FileDigest.of(tmp_path / "m.onnx")
    with (
        running_service(store.settings.home, storage_settings, workers=0) as service,
        Client(service.url) as client,
    ):

        def download():
            link, digest = store.blobs.url(blob, "m.onnx", 600), hashlib.sha256()
            with httpx.stream("GET", httpx.URL(service.url).join(link)) as response:
                for chunk in response.iter_bytes():
                    digest.update(chunk)
            assert digest.hexdigest() == blob.sha256

        transfers = {
            "model": lambda: client.upload_model(tmp_path / "m.onnx"),
            "external data": lambda: client.upload_model(tmp_path / "e.onnx", tmp_path / "e.data"),
            "samples": lambda: client.upload_samples(tmp_path / "x.npz"),
            "download": download,
        }
        root = psutil.Process(service.process.pid)
        idle = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
        for name, transfer in transfers.items():
            with watching_memory(root.pid, 0.03) as memory:  # The reading child counts too.
                transfer()
                time.sleep(0.1)
            print(f"{name}: {(memory.peak - idle) / MB:.0f} MB")
            assert 0 < memory.peak < idle + MOST_ADDED, name


def test_too_large_an_upload_is_refused_before_it_is_sent(tmp_path):
    head = "POST /v1/models HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99000000000\r\n"
    head += "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    (tmp_path / "m.onnx").write_bytes(bytes(50 * MB))
    with running_service(tmp_path, {"TUNERY_MAX_UPLOAD_BYTES": "1MB"}, workers=0) as service:
        with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), 60) as connection:
            connection.sendall(head.encode())
            assert connection.recv(12) == b"HTTP/1.1 413"
        # A client that reads only once it has sent everything gets the reason too.
        with Client(service.url) as client, pytest.raises(InputError, match="MAX_UPLOAD_BYTES"):
            client.upload_model(tmp_path / "m.onnx")
