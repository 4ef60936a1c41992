"""The examples of deploying a model."""

import socket
import subprocess
import sys

import httpx
import pytest

from tests.documents import adapted, example
from tests.repository import CHECKOUT


@pytest.fixture
def compiled(shell):
    shell.run("tunery compile model.onnx -o out")
    return shell


@pytest.mark.network
def test_a_host_installs_the_runtime_alone_and_runs_a_session(compiled, tmp_path):
    python = compiled.install("host", "numpy") / "python"
    pip = f"{sys.executable} -m uv pip install --python={python} "
    install = example("serving.md#running-a-model-in-a-server")
    compiled.run(adapted(install, {"pip install ": pip, "./sdk": CHECKOUT / "sdk"}))

    script = example("serving.md#in-place-of-onnx-runtime") + "print(result.shape)"
    assert compiled.python(script, f"{python} -I") == "(1, 3, 224, 224)\n"
    assert not {"tvm", "tvm_ffi", "ziglang"} & {p.name for p in tmp_path.glob("host/lib/*/*/*")}


def test_a_library_gets_our_session_in_place_of_onnx_runtimes(compiled):
    library = """
from onnxruntime import InferenceSession, SessionOptions, get_available_providers
session = InferenceSession("out/bundle.tar.gz", SessionOptions(), get_available_providers())
print(session.get_outputs()[0].name)
"""
    script = example("serving.md#in-place-of-onnx-runtime", 2) + library
    assert compiled.python(script) == "result\n"


def test_gunicorn_preloads_a_model_for_its_children(compiled, tmp_path):
    (tmp_path / "app.py").write_text(example("serving.md#forking"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, given = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = adapted(example("serving.md#forking", 2), {"127.0.0.1:8080": f"fd://{given}"})
        server = subprocess.Popen(
            command.split(), cwd=tmp_path, env=compiled.environment, pass_fds=[given]
        )
    with server:
        try:
            answers = [httpx.get(url, timeout=60).json() for _ in range(5)]
        finally:
            server.terminate()
    assert answers == [1.0] * 5


def test_the_c_example_builds_and_runs(compiled, tmp_path):
    (tmp_path / "example.c").write_text(example("bundle.md#the-c-interface"))
    unpack = example("bundle.md#deploying-a-bundle").splitlines()[0]
    assert compiled.run(f"{unpack}\n{example('bundle.md#the-c-interface', 2)}") == "result: 0.5\n"
