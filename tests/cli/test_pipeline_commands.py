"""The commands around a job, against one real service. They run in the test's own process."""

import subprocess
import sys

import onnx
import pytest

import tunery
from benchmarks.service import running_service
from tests.graphs import Graph
from tests.stored import HARDWARE, HOST
from tunery.arrays import write_npz
from tunery_cli import main, private
from tunery_storage.workers import Host

TARGETS = "--target=host", "--target=graviton"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture
def remote(command, service, monkeypatch):
    monkeypatch.setenv("TUNERY_SERVER", service.url)
    return command


def layer(path, seed=0):
    graph = Graph(seed=seed)
    y = graph.MatMul(graph.input("x", [4, 16], declared=["n", 16]), graph.weights(16, 8))
    write_npz(path.with_name("x.npz"), graph.values)
    return graph.save(path, y)


@pytest.fixture
def compiled(remote, tmp_path):
    """Only the first call in this file builds. The others are hits."""
    model = layer(tmp_path / "m.onnx")
    return lambda *more: remote(
        "compile", model, "--shape=4,16", "--trials=0", "--threads=1", *more
    )


def test_one_upload_compiles_for_several_targets(compiled, service, tmp_path):
    status, jobs, said = compiled("-o", "out", *TARGETS, "--json")

    assert status == 0 and [job["verification"]["status"] for job in jobs] == ["passed", "not_run"]
    assert service.log.read_text().count('"/v1/models"') == 1
    bundles = [
        (tmp_path / "out" / name / "bundle.tar.gz").exists() for name in ("host", "graviton")
    ]
    assert bundles == [True, False] and "`tunery runtime graviton`" in said
    assert ("ONNX Runtime is faster" in said) == (jobs[0]["speed"]["speedup"] < 1)
    assert said.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("gates", "words"),
    [
        (["--max-latency=0.001us"], "may be 1e-06 ms at most"),
        (["--min-speedup=1e6x"], "must be 1e+06x"),
        (["--require-verified", "--target=graviton"], "has not been verified"),
        (["--max-latency=60s", "--target=graviton"], "latency is unknown"),
    ],
)
def test_a_gate_exits_with_3_and_delivers_nothing(gates, words, compiled, tmp_path):
    status, job, said = compiled("-o", "out", *gates, "--json")
    assert (status, job["state"]) == (3, "succeeded") and words in said
    assert not (tmp_path / "out").exists()


def test_a_gate_holds_back_only_the_target_that_fails_it(compiled, tmp_path):
    gates = "--require-verified", "--max-latency=60s", "--min-speedup=1e-6"
    status, shown, said = compiled("-o", "out", *TARGETS, *gates)
    assert status == 3 and "Error: graviton: A release gate" in said and "tunery download" in shown
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["host"]
    assert (
        compiled("-o", "out", "--max-latency=fast")[0]
        == compiled("-o", "o", "--min-speedup=0")[0]
        == 2
    )


def test_several_targets_become_one_version_or_none(compiled, remote, tmp_path):
    status, shown, _ = compiled("-o", "built", *TARGETS, "--release=fraud", "--require-verified")
    assert status == 3 and shown.count("fraud is left as it was") == 2
    assert remote("releases", "list", "--json")[1] == []

    status, jobs, _ = compiled("-o", "built", *TARGETS, "--release=fraud", "--json")

    assert status == 0 and [job["release_version"] for job in jobs] == [1, 1]
    assert remote("download", "fraud", "-o", "all")[0] == 0
    for target in ("host", "graviton"):
        assert remote("download", "fraud@1", "-o", target, f"--target={target}")[0] == 0
        folders = (f"built/{target}", f"all/{target}", target)
        assert len({(tmp_path / each / "model.so").read_bytes() for each in folders}) == 1
    status, _, said = remote("download", "fraud", "-o", "host")
    assert status == 2 and "has several targets: 'graviton', 'host'" in said
    assert remote("download", "fraud", "-o", "no", "--require-verified")[0] == 3
    assert remote("download", jobs[0]["id"], "-o", "no", "--target=host")[0] == 2
    assert not (tmp_path / "no").exists()


def test_several_targets_do_not_replace_a_job_that_was_submitted_later(
    compiled, remote, service, monkeypatch
):
    promote = tunery.Client.promote

    def after_a_colleague(client, name, *jobs, **options):
        model, shapes = client.job(jobs[0]).model, {"x": [4, 16]}
        fields = {"shapes": shapes, "threads": 1, "tuning": {"trials": 0}, "release": name}
        client.wait(client.submit(tunery.JobRequest(model=model, **fields)).id)
        return promote(client, name, *jobs, **options)

    monkeypatch.setattr(tunery.Client, "promote", after_a_colleague)
    status, _, said = compiled("-o", "out", *TARGETS, "--release=raced")
    assert status == 0 and "raced@1 has job" in said and "submitted later" in said
    assert len(remote("releases", "list", "raced", "--json")[1]) == 1


def test_a_refused_target_leaves_no_job_running(compiled, remote):
    status, _, said = compiled("-o", "out", "--target=x86-64-v3", "--target=mars")
    assert status == 2 and "no target 'mars'" in said
    assert remote("jobs", "--limit=1", "--json")[1][0]["state"] == "cancelled"


def test_jobs_logs_download_and_cancel(compiled, remote, service, tmp_path):
    hit = compiled("-o", "out", "--json")[1]
    built = remote("jobs", "--state=succeeded", "--limit=100", "--json")[1][-1]
    assert f"{hit['id']} " in remote("jobs")[1].splitlines()[1] and "m.onnx" in remote("jobs")[1]
    assert "ONNX Runtime (" in remote("jobs", built["id"])[1] and built["speed"] == hit["speed"]
    log = [line[21:] for line in remote("logs", "--follow", built["id"])[1].splitlines()]
    steps = ["Submitted.", "Attempt 1 has begun.", "Building.", "Racing.", "Succeeded."]
    assert [line for line in log if line in steps] == steps

    assert remote("download", hit["id"], "-o", "no", "--min-speedup=1e6")[0] == 3
    assert remote("download", hit["id"], "-o", "one", "--only=bundle.tar.gz")[0] == 0
    assert [path.name for path in tmp_path.glob("[no][on]*/*")] == ["bundle.tar.gz"]

    with tunery.Client(service.url) as client:
        waiting = client.submit(tunery.JobRequest(model=hit["model"], shapes={"x": [5, 16]})).id
    assert remote("cancel", waiting, "--json")[1]["state"] == "cancelled"
    assert remote("download", waiting, "-o", "no")[0] == 1
    assert remote("cancel", hit["id"])[0] == remote("logs", "nothing")[0] == 2


def test_bench_races_only_the_model_that_the_artifact_is_of(compiled, remote, tmp_path):
    compiled("-o", "out")
    status, figures, _ = remote("bench", "out", "m.onnx", "--duration=0", "--json")
    assert (status, figures["rounds"]) == (0, 3) and figures["max_error"] < 1e-5
    assert figures["speedup"] > 0 < figures["onnxruntime_ms"]
    gated = remote("bench", "out", "m.onnx", "--duration=0", "--inputs=x.npz", "--min-speedup=1e6")
    assert gated[0] == 3 and "Speed-up" in gated[1]
    status, _, said = remote("bench", "out", layer(tmp_path / "other.onnx", seed=1))
    assert status == 1 and "Was it built from these files?" in said


def test_targets_and_doctor_ask_the_server(compiled, remote, closed_port):
    compiled("-o", "out")  # So the worker has registered.
    assert "the workers (1 live)" in remote("targets")[1].splitlines()[1]
    status, findings, _ = remote("doctor", "--json")
    details = {each["check"]: each["detail"] for each in findings}
    assert status == 0 and list(details) == ["server", "access", "links", "workers"]
    assert details["links"].startswith("fetched")
    status, shown, _ = remote("doctor", f"--server=http://127.0.0.1:{closed_port}")
    assert status == 1 and "Cannot reach" in shown


def test_doctor_names_each_fault_and_tries_the_rest(command, monkeypatch, closed_port, tmp_path):
    (tmp_path / "targets.toml").write_text(
        f"[targets.graviton]\ntracker = '127.0.0.1:{closed_port}'"
    )
    monkeypatch.setenv("TUNERY_TARGETS", "targets.toml")
    monkeypatch.setenv("TUNERY_DATABASE_URL", f"postgresql://u:hunter22@127.0.0.1:{closed_port}/d")
    monkeypatch.setenv("TUNERY_WEBHOOKS", "absent.toml")
    monkeypatch.setenv("TUNERY_LEASES", "1")

    status, findings, _ = command("doctor", "--json")

    faults = {each["check"]: each["status"] for each in findings if each["status"] != "ok"}
    failed = dict.fromkeys(["database", "webhooks", "devices of graviton"], "failed")
    assert (status, faults) == (1, failed | {"settings": "warning", "runtimes": "warning"})
    assert {"compiler", "confinement", "links"} <= {each["check"] for each in findings}
    assert "hunter22" not in str(findings)


def test_inspect_tells_names_from_the_full_check_and_steers_no_terminal(command, tmp_path):
    graph = Graph()
    x = graph.input("\x1b[2J\n::error::", [2, 2])
    model = graph.model(graph.Sparkle(graph.Relu(graph.Relu(x)), domain="com.example"))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path := tmp_path / "m.onnx")
    uses = [
        {"name": "Relu", "nodes": 2, "supported": True},
        {"name": "com.example.Sparkle", "nodes": 1, "supported": False},
    ]
    for shapes in ([], ["--shape=?,2"]):
        status, found, _ = command("inspect", path, *shapes, "--json")
        assert (status, found["operators"], found["supported"]) == (0, uses, False)
        assert found["by_name_only"] == (not shapes) == (found["problem"] is None)
    assert r"\x1b[2J\n::error::  float32 of any shape" in command("inspect", path)[1]
    assert "can compile it. It has 1 tunable" in command("inspect", layer(path), "--shape=4,16")[1]
    assert command("inspect", path, "--shape=4,17")[0] == 2


def test_a_private_job_may_wait_for_its_turn_longer_than_a_lease(
    command, open_store, tmp_path, monkeypatch
):
    store, run_job = open_store(TUNERY_LEASE_S="1.5"), private.run_job

    def beside_a_reaper(*arguments):
        store.leases.reclaim_expired()
        run_job(*arguments)

    monkeypatch.setattr(private, "run_job", beside_a_reaper)
    options = "--shape=4,16", "--target=x86-64-v3", "--target=x86-64-v4", "--json"
    status, jobs, said = command("compile", layer(tmp_path / "m.onnx"), "-o", "out", *options)
    assert status == 0 and [job["attempts"] for job in jobs] == [1, 1], said


def test_a_worker_that_gains_a_runtime_does_not_hit_what_has_no_bundle():
    lacking = Host(**dict(HOST) | {"without_runtime": ("graviton",)})
    arm = HARDWARE.model_copy(update={"label": "graviton"})
    assert lacking.builder_for(arm) != HOST.builder_for(arm)
    assert lacking.builder_for(HARDWARE) == HOST.builder_for(HARDWARE)


def test_help_imports_nothing_heavy():
    heavy = "pydantic", "httpx", "numpy", "rich", "sqlalchemy", "flask", "importlib.metadata"
    script = f"import sys; sys.modules.update(dict.fromkeys({heavy}))\n"
    script += "from tunery_cli.main import tunery\n"
    script += "for name in tunery.commands: tunery([name, '--help'], standalone_mode=False)"
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.count("Usage:") == len(main.tunery.commands) and "[default: xgb]" in shown
