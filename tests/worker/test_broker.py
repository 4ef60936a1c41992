"""The broker is the one that Tunery's setting names, and proves it where that asks for TLS."""

import contextlib
import gc
import importlib.metadata
import re
import socket
import ssl
import sys
import threading

import httpx
import psutil
import pytest
import redis as redis_client

from benchmarks.servers import Redis
from benchmarks.service import running_service
from tests.commands import tunery_command, wait_for
from tests.documents import adapted, example, exported
from tests.graphs import Graph
from tunery import Client, JobRequest
from tunery.errors import UnavailableError
from tunery_common.settings import Settings
from tunery_worker.queue import JobQueue


@pytest.fixture(scope="module")
def secure_redis(certificate):
    class SecureRedis(Redis):
        def _command(self):
            files = [
                "--tls-cert-file",
                certificate,
                "--tls-key-file",
                certificate.with_suffix(".key"),
            ]
            ports = ["--port", "0", "--tls-port", str(self.port)]
            return [*super()._command(), *ports, *files, "--tls-auth-clients", "no"]

    with SecureRedis() as server:
        yield server


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(url):
        monkeypatch.setenv("TUNERY_HOME", str(tmp_path))
        monkeypatch.setenv("TUNERY_BROKER_URL", url)
        JobQueue(Settings.from_environment()).check()

    return check


def test_redis_must_show_a_trusted_certificate_for_its_name(
    check, secure_redis, certificate, monkeypatch
):
    def url(host, query=""):
        return f"rediss://:{secure_redis.password}@{host}:{secure_redis.port}/0{query}"

    with pytest.raises(UnavailableError, match="certificate verify failed"):
        check(url("localhost"))
    with pytest.raises(UnavailableError, match="mismatch"):
        check(url("127.0.0.1", f"?ssl_ca_certs={certificate}"))
    check(url("localhost", f"?ssl_ca_certs={certificate}"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    check(url("localhost"))


def test_the_manuals_url_names_a_private_authority(check, secure_redis, certificate):
    ours = {
        "PASSWORD@queue.example:6380": f"{secure_redis.password}@localhost:{secure_redis.port}",
        "/etc/tunery/ca.pem": certificate,
    }
    url = exported(adapted(example("service.md#tls-to-the-broker"), ours))["TUNERY_BROKER_URL"]
    check(url)
    with pytest.raises(UnavailableError, match="certificate verify failed"):
        check(url.partition("?")[0])


def test_amqps_checks_the_certificate_too(check, certificate, monkeypatch):
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def what_it_sends_to(host):
        def answer():
            with (
                contextlib.suppress(OSError),
                context.wrap_socket(listener.accept()[0], True) as tls,
            ):
                heard.append(tls.recv(4))

        with socket.create_server(("127.0.0.1", 0)) as listener:
            (server := threading.Thread(target=answer, daemon=True)).start()
            with pytest.raises(UnavailableError):
                check(f"amqps://{host}:{listener.getsockname()[1]}")
            server.join()
        return heard

    assert what_it_sends_to("localhost") == []
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert what_it_sends_to("127.0.0.1") == []
    assert what_it_sends_to("localhost") == [b"AMQP"]


def test_the_embedded_broker_gives_its_connections_back(store):
    queue = JobQueue(store.settings)
    gc.disable()
    try:
        for _ in range(20):  # More than its pool has.
            queue.check()
    finally:
        gc.enable()
    files = [file.path for file in psutil.Process().open_files()]
    assert files.count(str(store.settings.home / "broker.db")) == 1


def test_a_service_heeds_neither_the_current_folder_nor_others_variables(
    tmp_path, monkeypatch, secure_redis, certificate, closed_port
):
    (current := tmp_path / "current").mkdir()
    installed = {*sys.stdlib_module_names, *importlib.metadata.packages_distributions()}
    for name in {*installed, "tunery_api", "tunery_cli", "celeryconfig", "gunicorn.conf", "django"}:
        if "/" not in name:
            (current / f"{name}.py").write_text(f"import posix; posix.mkdir('ran {name}')")
    monkeypatch.chdir(current)
    place = f":{secure_redis.password}@localhost:{secure_redis.port}"
    others = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
    settings = {f"CELERY_{name}": f"redis://127.0.0.1:{closed_port}" for name in others} | {
        "TUNERY_BROKER_URL": f"rediss://{place}/1?ssl_ca_certs={certificate}",
        "CELERY_CONFIG_MODULE": "celeryconfig",
        "CELERY_LOADER": "default",
        "DJANGO_SETTINGS_MODULE": "django",
        "GUNICORN_CMD_ARGS": "--pythonpath=. --pid='ran gunicorn'",
    }
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Relu(graph.input("x", [4])))

    with running_service(tmp_path / "home", settings) as service, Client(service.url) as client:
        client.check_ready()
        wait_for(lambda: any(target.workers for target in client.targets()))
        job = client.submit(JobRequest(model=client.upload_model(path).id))
        assert client.wait(job.id).state == "succeeded"
        assert [each.name for each in current.glob("ran *")] == []

    log = service.log.read_text()
    assert "CELERY_BROKER_URL is ignored" in log and "not announced" not in log
    assert str(closed_port) + "/" not in log


def test_a_service_starts_and_works_with_no_broker_and_uses_it_once_it_is_there(tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", graph.Relu(graph.input("x", [4])))
    with Redis() as redis:
        settings = redis.new_settings()
        redis.kill()
        with running_service(tmp_path / "home", settings) as service, Client(service.url) as client:
            assert client.check_ready().broker == "unavailable"
            assert "tunery_broker_up 0.0" in httpx.get(f"{service.url}/metrics").text
            assert client.compile(path, timeout_s=120).state == "succeeded"
            doctor = tunery_command(tmp_path, "doctor", f"--server={service.url}")
            assert doctor.returncode == 0 and re.search(r"broker +warning", doctor.stdout)

            redis.start()
            wait_for(lambda: client.check_ready().broker == "ok")
            with redis_client.Redis.from_url(settings["TUNERY_BROKER_URL"]) as broker:
                wait_for(lambda: broker.info("clients")["blocked_clients"])
