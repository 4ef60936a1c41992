"""`--precision auto` and its options, from the command."""

import json
import tarfile

import numpy as np
import pytest

import tunery
from tests.calibration_data import accuracy, dense_model, relu_model, sets
from tests.uploads import npz, written
from tunery.documents import Job, SearchProgress
from tunery_cli.progress import Progress
from tunery_cli.summaries import summary
from tunery_compiler.verification.reference import run_model

AUTO = "--precision=auto --calibration=inputs"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--precision=int8", "Add --calibration"),
        ("--calibration=inputs --max-error=0.1", "--calibration and --max-error would have no"),
        ("--precision=float16 --keep-float32=head", "--keep-float32 would have no effect"),
        (f"{AUTO} --max-error=5", "Give --max-error as a share above 0 and below 1"),
        (f"{AUTO} --max-error=nan", "Give --max-error as a share"),
        (f"{AUTO} --pin=m.onnx", "narrowed.onnx with --pin"),
        (f"{AUTO} --target=cuda-sm80", "'cuda-sm80' is a GPU"),
        ("--precision=auto --calibration=images", "no .npz file in images, only 'cat.jpg'"),
    ],
)
def test_a_refusal_names_the_flags_and_comes_before_any_upload(command, tmp_path, flags, words):
    written(tmp_path, {"m.onnx": relu_model()})
    written(tmp_path / "inputs", sets())
    written(tmp_path / "images", {"cat.jpg": b""})
    status, _, messages = command("compile", "m.onnx", "-o", "out", *flags.split())
    assert status == 2 and words in messages and "uploading" not in messages


def test_a_bad_file_is_named_and_makes_no_job(command, tmp_path):
    written(tmp_path, {"m.onnx": relu_model()})
    written(tmp_path / "inputs", sets() | {"odd.npz": npz(x=np.ones((2, 4)))})
    status, _, messages = command("compile", "m.onnx", "-o", "out", *AUTO.split())
    assert status == 2 and "'odd.npz' has 'x' as float64" in messages
    assert command("jobs", "--json")[1] == []


def test_progress_and_the_summary_put_the_search_in_words():
    unset = dict.fromkeys(["threads", "latency_ms", "error", "finished_at"])
    usual = {"id": "j", "cache": "miss", "model": "m", "target": "t", "created_at": 0, "inputs": []}
    job = Job(**unset, **usual, state="running", stage="calibrating", tuning={}, verification={})
    job.search, drawn = SearchProgress(done=3, total=8), []
    Progress(lambda *row: drawn.append(row)).job()(job)
    assert drawn == [("", "calibrating", 0, "3 of 8 inputs")]

    job.accuracy = accuracy(limit_is_default=True)
    assert summary(job).splitlines()[-3:] == [
        "Accuracy  error 0.031, within the default limit of 0.05, on 4 held-out inputs",
        "Layers    1 in int8 with a run-time scale per row, 1 in float32",
        "Gain      2.50x float32, with default kernels in both",
    ]
    job.accuracy = accuracy(error=0, float32_reason="Nothing narrower was faster.")
    assert summary(job).endswith("Layers    all in float32. Nothing narrower was faster.")


def test_a_model_is_narrowed_within_its_limit_and_then_cached_inspected_and_raced(
    command, tmp_path
):
    """Whether narrowing is faster is the machine's to say, so each outcome must be consistent."""
    model, files = dense_model(tmp_path)
    flags = [*AUTO.split(), "--max-error=0.05", "--keep-float32=he*", "--trials=0", "--threads=1"]

    status, job, messages = command("compile", model, "-o", "out", *flags, "--json")

    assert status == 0 and "uploading calibration data" in messages
    found, out = job["accuracy"], tmp_path / "out"
    assert found == json.loads((out / "manifest.json").read_text())["accuracy"]
    assert found["error"] <= found["limit"] == 0.05 and job["verification"]["status"] == "passed"
    assert [layer["name"] for layer in found["layers"] if layer["pinned"]] == ["head"]
    is_narrowed = found["float32_reason"] is None
    assert (out / "narrowed.onnx").exists() == is_narrowed == (found["error"] > 0)
    with tarfile.open(out / "bundle.tar.gz") as bundle:
        bundle.extractall(deployed := tmp_path / "deployed", filter="data")
    assert not (deployed / "narrowed.onnx").exists()
    inputs = {"x": np.random.default_rng(1).standard_normal((16, 256), "float32")}
    ours, theirs = tunery.load(deployed).run(inputs)["y"], next(run_model(model, inputs))["y"]
    assert np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs)

    status, text, messages = command("compile", model, "-o", "out", *flags)
    assert status == 0 and "cache hit" in text and "uploading" not in messages
    assert "limit of 0.05" in text and "limit of 0.05" in command("inspect", out)[1]

    for folder in (out, deployed):
        status, race, _ = command("bench", folder, model, files[0], "--duration=0.1", "--json")
        assert status == 0 and ("accuracy" in race) == is_narrowed
        assert (race["max_error"] is None) == (is_narrowed and folder == deployed)
    (tmp_path / "other").mkdir()
    other, _ = dense_model(tmp_path / "other", seed=1)
    status, _, messages = command("bench", out, other, files[0])
    assert status == 1 and "Was it built from these files?" in messages
