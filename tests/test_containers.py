"""The Dockerfile's steps in a clean environment, wired together as compose.yaml says."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.servers import PROGRAMS
from tests.commands import wait_for
from tests.docker_stages import Image
from tests.graphs import assert_matches_onnxruntime, small_cnn

CHECKOUT = Path(__file__).parents[1]
TUNERY, MINIO = "", "minio"  # The stages. The last has no name.


@pytest.fixture(scope="module")
def services():
    passwords = {"POSTGRES_PASSWORD": "for-postgres", "MINIO_PASSWORD": "for-minio"}
    command = [PROGRAMS / "docker-compose", "--env-file=/dev/null", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=passwords))["services"]


@pytest.fixture
def image(tmp_path):
    with socket.socket() as api, socket.socket() as minio:
        for held in (api, minio):  # A server can bind beside them, and no other test will.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
        ports = {"8000": api.getsockname()[1], "9000": minio.getsockname()[1]}
        yield Image(CHECKOUT, tmp_path / "root", ports)
    shutil.rmtree(tmp_path / "root")  # Over a gigabyte, which pytest would keep.


def test_compose_opens_only_loopback_and_names_servers_that_it_has(services):
    assert services.keys() == {"api", "worker", "postgres", "redis", "minio"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    settings = services["worker"]["environment"]
    database = "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgres:5432/{POSTGRES_USER}"
    assert settings["TUNERY_DATABASE_URL"] == database.format(**services["postgres"]["environment"])
    assert settings["TUNERY_BROKER_URL"].startswith("redis://redis:6379")


@pytest.mark.parametrize(("extras", "wanted"), [("", False), ("--extra=cuda", True)])
def test_the_image_gets_a_host_compiler_only_with_nvcc(image, extras, wanted):
    """The step needs a real root, so its programs only say how they were called."""
    (stubs := image.root / "stubs").mkdir()
    for name in ("apt-get", "rm"):
        (stubs / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (stubs / name).chmod(0o755)
    variables = {"PATH": str(stubs), "EXTRAS": extras}
    calls = subprocess.check_output(image.setting("base", "RUN"), shell=True, env=variables)
    assert bool(re.search(rb"apt-get install .* g\+\+", calls)) == wanted
    assert image.setting("base", "ARG") == "EXTRAS=" and image.setting(TUNERY, "FROM") == "base"


@pytest.mark.network
def test_the_images_steps_install_a_service_that_compiles(image, services, postgres, redis):
    servers = postgres.new_settings() | redis.new_settings()
    for stage in (TUNERY, MINIO):
        image.build(stage, UV_COMPILE_BYTECODE="0")
        assert int(image.setting(stage, "USER")) > 0
    shutil.rmtree(image.root / "src")
    assert not list(image.root.glob("opt/tunery/lib/*/site-packages/pytest"))

    def options(name, **more):
        own = {key: image.here(value) for key, value in services[name]["environment"].items()}
        own |= {} if name == MINIO else servers | {"TUNERY_HOME": str(image.root / name)}
        variables = image.environment(MINIO if name == MINIO else TUNERY) | own | more
        return {"env": variables, "cwd": image.root}

    def tunery(*arguments, **variables):
        command = [*image.command(TUNERY, "ENTRYPOINT"), *arguments]
        return subprocess.check_output(command, text=True, **options("api", **variables))

    def is_healthy(name):
        check = image.command(MINIO if name == MINIO else TUNERY, "HEALTHCHECK")
        return subprocess.run(check, capture_output=True, **options(name)).returncode == 0

    with contextlib.ExitStack() as stack:

        def start(name, command):
            process = stack.enter_context(subprocess.Popen(command, **options(name)))
            stack.callback(process.terminate)

        minio = image.command(MINIO, "CMD")
        assert subprocess.run(minio, timeout=9, **options(MINIO, MINIO_ROOT_PASSWORD="")).returncode
        assert not is_healthy(MINIO) and not is_healthy("api")
        start(MINIO, minio)
        wait_for(lambda: is_healthy(MINIO))
        token = tunery("tokens", "create").strip()
        for name in ("api", "worker"):
            start(name, ["tunery", *map(image.here, services[name]["command"])])
        wait_for(lambda: is_healthy("api"))

        path, inputs = small_cnn(image.root / "m.onnx")
        server = image.here("--server=http://127.0.0.1:8000")
        tunery("compile", "m.onnx", "-o", "out", "--trials=3", server, TUNERY_TOKEN=token)

    np.savez(image.root / "x.npz", **inputs)
    tunery("run", "out", "--inputs=x.npz", "--outputs=y.npz")
    assert_matches_onnxruntime(dict(np.load(image.root / "y.npz")), path, inputs)
