"""Times requests to a service while many uploads and downloads stand still."""

import contextlib
import http.client
import os
import resource
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import click
import httpx
import numpy as np
import psutil

from benchmarks.service import environment_for, running_service
from tunery_common.hardware import detect_hardware
from tunery_common.settings import Settings
from tunery_storage.store import Store

FORM_START = b'--b\r\nContent-Disposition: form-data; name="file"; filename="m.onnx"\r\n\r\n'
FORM_END = b"\r\n--b--\r\n"

_FILE_BYTES = 2**24  # More than the sockets' buffers take.
_ROUTES = ("/healthz", "/readyz", "/v1/jobs")


@contextlib.contextmanager
def paused_post(
    url: str, body: bytes, sent: int, kind: str = "multipart/form-data; boundary=b"
) -> Iterator[http.client.HTTPConnection]:
    """It has sent that much of its body."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        headers = {"Content-Type": kind, "Content-Length": str(len(body))}
        connection.request("POST", urlsplit(url).path, body[:sent], headers)
        yield connection


@contextlib.contextmanager
def paused_download(url: str) -> Iterator[http.client.HTTPResponse]:
    """It has read only the headers."""
    place = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(place.netloc, timeout=60)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.request("GET", f"{place.path}?{place.query}")
        yield connection.getresponse()


def link_to(store: Store, content: bytes) -> str:
    """Below the service's URL."""
    (path := store.settings.home / "large").write_bytes(content)
    return store.blobs.url(store.files.put(path), path.name, 3600)


def _report(label: str, url: str, process: psutil.Process) -> None:
    times = []
    with httpx.Client(limits=httpx.Limits(max_keepalive_connections=0)) as http:
        for route in _ROUTES * 100:
            start = time.perf_counter()
            http.get(url + route).raise_for_status()
            times.append(1000 * (time.perf_counter() - start))
    family = process.children(recursive=True)
    memory = sum(each.memory_full_info().pss for each in family) / 1e6
    threads = sum(each.num_threads() for each in family)
    print(
        f"{label:<18}median {np.median(times):5.1f} ms  slowest {max(times):6.1f} ms  "
        f"{memory:5.0f} MB  {threads:3} threads"
    )


@click.command(help=__doc__)
def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"{detect_hardware().cpu}.")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as folder:
        environment = environment_for(Path(folder))
        os.environ.clear()
        os.environ.update(environment)
        link = link_to(Store(Settings.from_environment()), os.urandom(_FILE_BYTES))
        body = FORM_START + bytes(2**20) + FORM_END
        for count in (0, 200, 1000):
            with contextlib.ExitStack() as stack:
                service = stack.enter_context(running_service(Path(folder), workers=0))
                for _ in range(count):
                    stack.enter_context(paused_post(f"{service.url}/v1/models", body, 2**19))
                    stack.enter_context(paused_download(f"{service.url}/{link}"))
                _report(f"{count} of each", service.url, psutil.Process(service.process.pid))


if __name__ == "__main__":
    main()
