"""A real server whose clients stop in the middle, and whose processes share one replica's state."""

import contextlib
import json
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from benchmarks.paused import FORM_END, FORM_START, link_to, paused_download, paused_post
from benchmarks.service import running_service
from tests.commands import wait_for
from tests.graphs import Graph
from tunery_api.shared_rows import SharedRows

MANY = 200


def api_processes(service):
    (master,) = psutil.Process(service.process.pid).children()
    return master.children()


@pytest.fixture
def service(store):
    with running_service(store.settings.home, workers=0, options=["--api-processes=1"]) as own:
        yield own


def test_paused_transfers_hold_no_thread_and_can_go_on_or_vanish(service, store, tmp_path):
    graph = Graph()
    y = graph.MatMul(graph.input("x", [1, 64]), graph.weights(64, 64))
    form = FORM_START + graph.save(tmp_path / "m.onnx", y).read_bytes() + FORM_END
    link = link_to(store, content := os.urandom(2**24))
    (process,), url = api_processes(service), service.url

    with contextlib.ExitStack() as stack:
        for _ in range(MANY):
            upload = stack.enter_context(paused_post(f"{url}/v1/models", form, 9000))
            job = stack.enter_context(paused_post(f"{url}/v1/jobs", b"{}", 1, "application/json"))
            download = stack.enter_context(paused_download(f"{url}/{link}"))
        wait_for(lambda: len(list(store.settings.scratch.iterdir())) == MANY)

        for route in ("/healthz", "/readyz", "/v1/jobs", "/"):
            assert httpx.get(url + route, timeout=60).status_code == 200
        assert process.num_threads() < MANY / 4
        upload.send(form[9000:])
        assert json.load(upload.getresponse())["name"] == "m.onnx"
        job.send(b"}")
        assert "model" in json.load(job.getresponse())["detail"]
        assert download.read() == content

    wait_for(lambda: not list(store.settings.scratch.iterdir()))
    wait_for(lambda: process.num_fds() < MANY / 4)
    assert "Traceback" not in service.log.read_text()


def test_a_refused_upload_that_keeps_coming_holds_up_nobody(service):
    address = urlsplit(service.url)
    with socket.create_connection((address.hostname, address.port)) as client:
        head = f"POST /v1/models HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**50}\r\n\r\n"
        client.sendall(head.encode())
        assert client.recv(12) == b"HTTP/1.1 413"
        with subprocess.Popen(["cat", "/dev/zero"], stdout=client, stderr=subprocess.PIPE) as flood:
            assert httpx.get(f"{service.url}/healthz", timeout=20).status_code == 200
            assert flood.wait(20)
    assert "TIMEOUT" not in service.log.read_text()


def test_requests_that_wait_for_the_database_hold_up_no_health_check(service, store):
    with (
        contextlib.closing(sqlite3.connect(store.database.url.database)) as writer,
        ThreadPoolExecutor(20) as pool,
    ):
        writer.execute("BEGIN IMMEDIATE")
        cancel = f"{service.url}/v1/jobs/none/cancel"
        waiting = [pool.submit(httpx.post, cancel, timeout=60) for _ in range(20)]
        (process,) = api_processes(service)
        wait_for(lambda: process.num_threads() > 16)
        assert httpx.get(f"{service.url}/healthz", timeout=60).status_code == 200
        assert not any(each.done() for each in waiting)
        writer.rollback()
    assert {each.result().status_code for each in waiting} == {404}


def test_the_processes_of_a_replica_share_a_rate_and_a_histogram(store):
    settings, options = {"TUNERY_MAX_REQUESTS_PER_S": "0.001"}, ["--api-processes=2"]
    tokens = [store.tokens.create(name, "operator")[1] for name in ("busy", "other")]
    busy, other = ({"Authorization": f"Bearer {token}"} for token in tokens)
    with running_service(store.settings.home, settings, workers=0, options=options) as service:
        statuses = []
        for absent in wait_for(lambda: (found := api_processes(service))[1:] and found):
            absent.suspend()
            try:
                statuses.append(httpx.get(f"{service.url}/v1/jobs", headers=busy).status_code)
            finally:
                absent.resume()
        metrics = httpx.get(f"{service.url}/metrics", headers=other).text
    assert statuses == [200, 429]
    for status in statuses:
        assert f'_seconds_count{{route="GET /v1/jobs",status="{status}"}} 1.0' in metrics


def test_threads_of_several_processes_lose_no_change_to_shared_rows():
    tables = [SharedRows(2), SharedRows(2)]

    def count(rows):
        for turn in range(300):
            with rows.changing(f"row {turn % 6}") as row:
                time.sleep(0)  # So that others come while it is locked.
                row[:] = row[0] + 1, row[1] + turn % 6

    def child():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, tables * 2))

    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
    for each in children:
        each.start()
    for each in children:
        each.join()
    expected = {f"row {n}": [200, 200 * n] for n in range(6)}
    assert [rows.read() for rows in tables] == [expected] * 2
