import pytest

import tunery
from benchmarks.models import MODELS
from tests.commands import tunery_command
from tests.graphs import assert_matches_onnxruntime
from tests.marks import first


@pytest.mark.network
@pytest.mark.parametrize(
    "name", first(1, ["resnet18", "minilm", "mobilenet_v2", "shufflenet_v2", "convnext_tiny"])
)
def test_a_benchmark_model_compiles_and_verifies(name, tmp_path):
    model = MODELS[name](tmp_path)
    shapes = [f"--shape={key}={list(array.shape)}" for key, array in model.inputs.items()]
    options = ["-o", tmp_path / "out", "--trials=4", "--json", *shapes]

    done = tunery_command(tmp_path / "home", "compile", model.path, *options)

    assert done.returncode == 0, done.stderr
    assert tunery.Job.model_validate_json(done.stdout).verification.status == "passed"
    outputs = tunery.load(tmp_path / "out").run(model.inputs)
    assert_matches_onnxruntime(outputs, model.path, model.inputs)
