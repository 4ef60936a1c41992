import contextlib
import json
import os
import pty
import signal
import subprocess

import numpy as np
import onnx
import psutil
import pytest

from benchmarks.service import environment_for, running_service
from tests.commands import TUNERY, tunery_command
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tunery import Client, JobRequest
from tunery.arrays import read_npz, write_npz


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def processes_using(home):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if str(home) in str(process.environ()) else []
    return found


def start_compile(home, path, *options, **streams):
    command = [TUNERY, "compile", path, "-o", home.parent / path.stem, *options]
    return subprocess.Popen(command, env=environment_for(home), text=True, **streams)


def test_compile_and_run_with_awkward_names_external_data_and_samples(home, tmp_path):
    graph = Graph()
    x, z = graph.input("a=b/c:0 é", [2, 30], declared=["n", 30]), graph.input("file", [20])
    y = graph.Add(graph.MatMul(x, graph.weights(30, 20)), z, output="0.out")
    path, data = tmp_path / "my model.onnx", tmp_path / "my model.onnx.data"
    onnx.save(graph.model(y), path, save_as_external_data=True, location=data.name)
    write_npz(tmp_path / "x.npz", graph.values)
    options = ["-o", tmp_path / "out", "--trials", "2", "--json"]

    first = tunery_command(home, "compile", data, path, *options, "--shape", f"{x}=2,30")
    second = tunery_command(
        home, "compile", path, data, *options, "--sample-inputs", tmp_path / "x.npz"
    )
    ran = tunery_command(
        home,
        "run",
        tmp_path / "out",
        "--inputs",
        tmp_path / "x.npz",
        "--outputs",
        tmp_path / "y.npz",
    )

    assert [done.returncode for done in (first, second, ran)] == [0, 0, 0], first.stderr
    assert [json.loads(done.stdout)["cache"] for done in (first, second)] == ["miss", "hit"]
    assert_matches_onnxruntime(read_npz(tmp_path / "y.npz"), path, graph.values)


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        ("not a model", [], "not an ONNX model"),
        ("cut off", [], "cut off"),
        ("open dimension", ["--target", "cuda-sm80"], "--shape image=1,3,12,12"),
        (None, ["--shape", "?,3,12,12"], "Only open dimensions"),
        ("unsupported operator", [], "com.example.Sparkle"),
        (None, ["--target", "mars"], "no target 'mars'"),
        (None, ["--budget", "soon"], "90s"),
        (None, ["--shape", "1,3", "--shape", "image=1"], "NAME="),
        (None, ["--tuner", "magic"], "xgb"),
        (None, ["--server", "localhost"], "http://"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(fault, options, words, command, tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx", batch="n" if fault == "open dimension" else 1)
    if fault == "unsupported operator":
        graph = Graph()
        graph.save(path, graph.Sparkle(graph.input("x", [2, 2]), domain="com.example"))
    elif fault in ("not a model", "cut off"):
        path.write_bytes(b"hello" if fault == "not a model" else path.read_bytes()[:500])

    status, _, said = command("compile", path, "-o", tmp_path / "out", *options)

    assert status == 2 and words in said
    assert not (tmp_path / "out").exists()


def test_run_without_an_artifact_exits_with_2(home, tmp_path):
    np.savez(tmp_path / "x.npz")
    options = ["--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"]
    done = tunery_command(home, "run", tmp_path, *options)
    assert done.returncode == 2 and "manifest.json" in done.stderr


def test_an_unreachable_server_exits_with_1(home, tmp_path, closed_port):
    path, _ = small_cnn(tmp_path / "m.onnx")
    server = f"http://127.0.0.1:{closed_port}"
    done = tunery_command(home, "compile", path, "-o", tmp_path / "out", TUNERY_SERVER=server)
    assert done.returncode == 1 and "Cannot reach" in done.stderr


def test_compiles_run_beside_each_other_and_a_server_and_take_only_their_own_job(home, tmp_path):
    paths = [small_cnn(tmp_path / f"m{seed}.onnx", seed)[0] for seed in range(2)]
    with running_service(home, workers=0) as service, Client(service.url) as client:
        waiting = client.submit(JobRequest(model=client.upload_model(paths[0]).id))
        compiles = [start_compile(home, path, "--trials=2") for path in paths]
        assert [process.wait() for process in compiles] == [0, 0]
        assert client.job(waiting.id).state == "queued"


def test_compile_uses_a_server_with_its_token_and_a_separate_worker(home, store, tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    _, token = store.tokens.create("vision", "writer")
    with running_service(home, workers=0) as service:
        worker = subprocess.Popen([TUNERY, "worker"], env=environment_for(home))
        options = ["-o", tmp_path / "out", "--trials=0", "--server", service.url]
        try:
            refused, done = (
                tunery_command(tmp_path / "unused", "compile", path, *options, TUNERY_TOKEN=given)
                for given in ("", token)
            )
        finally:
            worker.terminate()
        assert (done.returncode, worker.wait()) == (0, 0), done.stderr
    assert refused.returncode == 2 and "TUNERY_TOKEN" in refused.stderr
    assert (tmp_path / "out/model.so").exists() and not (tmp_path / "unused").exists()


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_no_process(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    path, _ = small_cnn(tmp_path / "m.onnx")
    screen, terminal = pty.openpty()
    process = start_compile(home, path, "--json", stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"2 trials" not in shown and b"3 trials" not in shown:
        shown += os.read(screen, 4096)
    helpers = processes_using(home)

    process.send_signal(signal.SIGINT)

    output, _ = process.communicate()
    os.close(screen)
    assert "━" in shown.decode(errors="replace")
    assert (process.returncode, json.loads(output)["state"]) == (1, "cancelled")
    _, alive = psutil.wait_procs(helpers, timeout=10)
    assert len(helpers) == 3 and all(p.status() == psutil.STATUS_ZOMBIE for p in alive)
