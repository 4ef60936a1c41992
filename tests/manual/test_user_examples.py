"""The examples for those who compile and run models, as they are written."""

import importlib.metadata
import json
import platform
import re
import sys
import tarfile

import httpx
import numpy as np
import pytest
import yaml
from werkzeug import Request, Response

import tunery
from tests.documents import adapted, example
from tests.emulator import emulated_gpu
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.loopback import serving
from tests.programs import bare_path
from tests.repository import CHECKOUT, run, snapshot
from tests.sized_models import text_model

ARTIFACT = {
    *("model.so", "model.params", "graph.json", "records.jsonl"),
    *("report.html", "manifest.json", "bundle.tar.gz"),
}
EXPORT_FROM_MXNET = """
import mxnet, numpy

net = mxnet.gluon.nn.HybridSequential()
net.add(mxnet.gluon.nn.BatchNorm(gamma_initializer="uniform"), mxnet.gluon.nn.Activation("relu"))
net.initialize()
net.hybridize()
x = numpy.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")
net(mxnet.nd.array(x))
net.export("net")
"""


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def assert_is_a_verified_artifact(folder):
    assert {path.name for path in folder.iterdir()} == ARTIFACT
    assert manifest(folder)["verification"]["status"] == "passed"


@pytest.fixture
def client(server):
    with tunery.Client(server["TUNERY_SERVER"], token=server["TUNERY_TOKEN"]) as client:
        yield client


def test_make_knows_the_readmes_first_commands():
    """They cannot run here: one takes minutes, and the other is these tests."""
    script = adapted(example("README.md#tunery"), {"make ": "make --dry-run "})
    steps = run("sh", "-ec", script, cwd=CHECKOUT)
    assert "-m benchmarks resnet18 --keep build" in steps and "pytest" in steps


def test_the_readmes_model_is_inspected_compiled_and_run(shell, tmp_path):
    assert "can compile it" in shell.run(example("README.md#your-own-model"))
    shell.python(example("README.md#your-own-model", 2) + "numpy.savez('again.npz', **outputs)")
    for name in ("y.npz", "again.npz"):
        assert_matches_onnxruntime(dict(np.load(tmp_path / name)), shell.model, shell.inputs)


def test_inspect_says_that_a_model_compiles(shell):
    assert "can compile it" in shell.run(example("models.md#supported-models"))


def test_a_shape_with_no_name_fixes_the_only_input(shell, tmp_path):
    graph = Graph()
    graph.save(shell.model, graph.Relu(graph.input("x", [1, 3, 4, 4], declared=["n", 3, "h", "w"])))
    shell.run(example("cli.md#tunery-compile-file--o-dir"))
    assert tuple(tunery.load(tmp_path / "out").inputs[0].shape) == (1, 3, 224, 224)


def test_open_sizes(shell, tmp_path):
    _, inputs = text_model(tmp_path / "bert.onnx")
    np.savez(tmp_path / "x.npz", **inputs)
    assert re.findall(r"^Open +(.*)", shell.run(example("cli.md#open-sizes")), re.MULTILINE) == [
        "batch (typically 1), length (typically 32)",
        "batch (typically 2), length (typically 5)",
        "batch (typically 1), length=1..64 (typically 32)",
    ]


def test_a_model_with_nothing_to_narrow_stays_in_float32(shell, tmp_path):
    (tmp_path / "inputs").mkdir()
    for number in range(8):
        np.savez(tmp_path / f"inputs/{number}.npz", image=shell.inputs["image"] + number)
    summary = shell.run(example("precision.md#trading-accuracy-for-speed"))
    assert "as the file has them. The model has no convolution or matrix product" in summary
    assert_is_a_verified_artifact(tmp_path / "out")
    assert manifest(tmp_path / "out")["accuracy"]["limit"] == 0.05


def test_several_sets_of_shapes(shell, tmp_path):
    graph = Graph()
    ids = graph.input("ids", [1, 4], "int64", declared=["batch", "length"])
    graph.save(tmp_path / "bert.onnx", graph.Gather(graph.weights(50, 8), ids))
    shell.run(example("cli.md#several-sets-of-shapes"))
    sets = tunery.load(tmp_path / "out").shape_sets
    assert [tuple(ids.shape) for (ids,) in sets] == [(1, 64), (1, 128), (8, 128)]


def test_several_targets(shell, tmp_path):
    shell.run(example("cli.md#several-targets"))
    assert_is_a_verified_artifact(tmp_path / "out/host")
    assert manifest(tmp_path / "out/raspberry-pi-4")["target"]["triple"] == "aarch64-linux-gnu"


def test_a_preset_with_no_device_is_listed_and_built(shell, tmp_path):
    listed, _, _ = shell.run(example("targets.md#targets-and-devices")).partition("\nJob")
    verification = manifest(tmp_path / "out")["verification"]
    assert "graviton" in listed
    assert (verification["status"], verification["host_check"]["status"]) == ("not_run", "passed")


def test_the_commands_for_users_of_tvmc(shell, tmp_path):
    assert "ONNX Runtime" in shell.run(example("from-autotvm.md#tvmc"))
    assert_matches_onnxruntime(dict(np.load(tmp_path / "y.npz")), shell.model, shell.inputs)


def test_sample_outputs_are_the_reference(shell, tmp_path):
    np.savez(tmp_path / "y.npz", result=np.maximum(shell.inputs["image"], 0))
    shell.run(example("verification.md#verification"))
    assert manifest(tmp_path / "out")["verification"]["reference"] == "sample outputs"


def test_the_bundles_cpp_example_builds_and_runs(shell, tmp_path):
    np.save(tmp_path / "x.npy", shell.inputs["image"])
    unpack = example("bundle.md#deploying-a-bundle").splitlines()[0]
    shell.run(f"tunery compile model.onnx -o out\n{unpack}\n{example('bundle.md#from-c')}")
    outputs = {"result": np.load(tmp_path / "model/output0.npy")}
    assert_matches_onnxruntime(outputs, shell.model, shell.inputs)


@pytest.mark.network
@pytest.mark.skipif(
    (platform.machine(), sys.version_info[:2]) != ("x86_64", (3, 11)),
    reason="MXNet needs x86-64 and Python 3.11.",
)
def test_mxnet_saves_samples_and_its_model_compiles_both_ways(shell, tmp_path):
    versions = f"--constraints={CHECKOUT / 'tests/oracle/requirements.lock'}"
    python = shell.install("with-mxnet", "mxnet", versions) / "python"
    shell.python(EXPORT_FROM_MXNET + example("models.md#mxnet-models", 2), python)

    first, second = shell.run(example("models.md#mxnet-models")).split("\nJob")

    assert "conversion from MXNet" in first and "against sample outputs" in second
    assert_is_a_verified_artifact(tmp_path / "out")


def test_the_cuda_extra_exists_and_a_model_compiles_on_an_emulated_gpu(local_shell, tmp_path):
    install, compile_ = example("gpus.md#gpus").splitlines()
    extra = re.match(r'pip install "\.\[(\w+)\]"', install)[1]
    needed = importlib.metadata.requires("tunery")
    assert any("nvcc" in each and each.endswith(f"extra == '{extra}'") for each in needed)

    (tmp_path / "gpu").mkdir()
    gpu = emulated_gpu(tmp_path / "gpu")
    local_shell.run(compile_, **gpu | {"PATH": f"{gpu['PATH']}:{local_shell.environment['PATH']}"})

    assert_is_a_verified_artifact(tmp_path / "out")
    assert manifest(tmp_path / "out")["target"]["precision"] == "float16"


def test_a_model_is_tuned_and_its_records_are_pinned_shared_and_managed(shell, client, tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [1, 8, 4, 4]), graph.weights(8, 1, 3, 3), group=8)
    graph.save(shell.model, graph.MatMul(graph.Flatten(x), graph.weights(32, 4)))

    shell.run(example("tuning.md#tuning-and-records"))
    (tuned,) = client.list_records(operator="conv")
    assert tuned.best.tuner == "ga" and not list(client.list_records(operator="dense"))

    shell.run(example("tuning.md#pinning-a-job"))
    for name in ("model.so", "model.params", "graph.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()

    shell.run(example("tuning.md#projects-and-the-pool"))
    assert [each.key for each in client.list_records(operator="conv", pool=True)] == [tuned.key]

    ours = {"http://tunery.example:8000": "$TUNERY_SERVER"}
    assert tuned.key[:8] in shell.run(adapted(example("tuning.md#managing-the-store"), ours))
    assert tuned.key in (tmp_path / "best.jsonl").read_text()
    assert [each.records for each in client.list_records(operator="conv")] == [tuned.records]


def test_the_apis_request_makes_a_job(shell, server, client, tmp_path):
    request = json.loads(example("http-api.md#jobs"))
    assert request["model"] == request["samples"] == "..."
    request["model"] = client.upload_model(shell.model).id
    request["samples"] = client.upload_samples(tmp_path / "x.npz").id
    headers = {"Authorization": f"Bearer {server['TUNERY_TOKEN']}"}

    answer = httpx.post(f"{server['TUNERY_SERVER']}/v1/jobs", json=request, headers=headers)

    job = client.wait(answer.raise_for_status().json()["id"])
    assert (job.state, job.threads) == ("succeeded", 1)


def test_the_client_compiles_a_model_and_load_runs_it(shell, tmp_path):
    shell.python(example("python.md#calling-a-server"))
    assert_is_a_verified_artifact(tmp_path / "out")
    script = example("python.md#running-an-artifact") + "print(outputs['result'].shape)"
    assert shell.python(script) == "(1, 3, 224, 224)\n"


def test_the_clients_steps_with_a_positional_key_make_one_job(shell, client, tmp_path):
    script = example("python.md#calling-a-server", 2) + "print(job.id)"
    first, second = (shell.python(script).strip() for _ in range(2))
    assert first == second and client.job(first).state == "succeeded"
    assert_is_a_verified_artifact(tmp_path / "out")


def test_the_pipelines_command_passes_its_gates(shell, tmp_path):
    shell.run(example("pipelines.md#pipelines"))
    assert_is_a_verified_artifact(tmp_path / "out")


def test_a_release_is_made_fetched_moved_and_pruned(shell, client, tmp_path):
    def run(script, **variables):
        return shell.run(script.replace("fraud", "manual"), **variables)

    run(example("releases.md#releases"))
    assert_is_a_verified_artifact(tmp_path / "deployed")
    job = client.compile(shell.model)
    shown = run(example("releases.md#promoting-and-rolling-back"), JOB=job.id)
    assert "rolled back from 2" in shown and "manual@2 (1 is current)" in shown

    run(example("releases.md#several-targets"))
    assert manifest(tmp_path / "pi")["target"]["name"] == "raspberry-pi-4"
    run(example("releases.md#stable-urls"))
    bundles = {(tmp_path / f"{folder}bundle.tar.gz").read_bytes() for folder in ("", "out/host/")}
    assert len(bundles) == 1
    assert "removed: 2. Kept: 1, 3." in run(example("releases.md#what-is-kept"))


def test_the_client_releases_a_model_and_fetches_that_version(shell, tmp_path):
    shell.python(example("python.md#releases"))
    assert_is_a_verified_artifact(tmp_path / "out")


def failing_at_first(url, route):
    """A proxy that answers the first request for the route with a 503 and its document."""
    pending = [route]

    @Request.application
    def application(request):
        if request.path in pending:
            return Response(json.dumps({"code": "unavailable", "detail": pending.pop()}), 503)
        place, headers = url + request.full_path, dict(request.headers)
        answer = httpx.request(request.method, place, content=request.get_data(), headers=headers)
        return Response(answer.content, answer.status_code)

    return application


def test_the_flow_with_curl(shell, server, client, tmp_path):
    script = example("pipelines.md#with-curl")
    path = bare_path(tmp_path / "bin", "curl", "jq")
    assert shell.attempt(adapted(script, {": 50}": ": 1e-9}"}), PATH=path).returncode == 3
    refused = shell.attempt(script, TUNERY_TOKEN="")
    assert refused.returncode and "token_required" in refused.stderr
    assert not (tmp_path / "bundle.tar.gz").exists()

    with serving(failing_at_first(server["TUNERY_SERVER"], "/v1/jobs")) as flaky:
        shell.run(script, PATH=path, TUNERY_SERVER=f"{flaky}/")

    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        assert "model.so" in bundle.getnames()
    assert client.release("fraud").target("host").job == next(client.jobs()).id


@pytest.mark.network
def test_the_github_actions_step_installs_a_small_client_and_can_fail(shell, server, tmp_path):
    (step,) = yaml.safe_load(example("pipelines.md#github-actions"))
    variables = server | {"TUNERY_REPOSITORY": snapshot(tmp_path / "repository").as_uri()}
    assert step["env"].keys() == variables.keys()

    assert "x ONNX Runtime" in shell.run(step["run"], RUNNER_TEMP=str(tmp_path), **variables)

    assert (tmp_path / "out/bundle.tar.gz").exists()
    installed = {
        path.name.partition("-")[0] for path in tmp_path.glob("tunery/lib/*/*/*.dist-info")
    }
    assert "tunery_client" in installed and not installed & {"tunery", "numpy", "apache_tvm"}
    again = re.sub(r"(python3 -m venv|pip install).*", "", step["run"]).replace("=50", "=1e-9")
    assert shell.attempt(again, RUNNER_TEMP=str(tmp_path)).returncode == 3
