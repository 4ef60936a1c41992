import numpy as np
import onnxruntime
import pytest

import tunery
from benchmarks.models import MODELS, ocr, voice
from benchmarks.models.quantised import hub_minilm
from benchmarks.models.transformers import texts
from tests.commands import tunery_command
from tests.graphs import assert_matches_onnxruntime
from tests.quantised_graphs import run_exactly


@pytest.mark.network
@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2", "convnext_tiny"])
def test_a_benchmark_model_compiles_and_verifies(name, tmp_path):
    model = MODELS[name](tmp_path)
    shapes = [f"--shape={key}={list(array.shape)}" for key, array in model.inputs.items()]
    options = ["-o", tmp_path / "out", "--trials=4", "--json", *shapes]

    done = tunery_command(tmp_path / "home", "compile", model.path, *options)

    assert done.returncode == 0, done.stderr
    assert tunery.Job.model_validate_json(done.stdout).verification.status == "passed"
    outputs = tunery.load(tmp_path / "out").run(model.inputs)
    assert_matches_onnxruntime(outputs, model.path, model.inputs)


def check_open_artifact(path, calls, folder, *options):
    out = folder / "out"
    done = tunery_command(
        folder / "home", "compile", path, "-o", out, "--require-verified", *options
    )

    assert done.returncode == 0, done.stderr
    model = tunery.load(out)
    for inputs in calls:
        assert_matches_onnxruntime(model.run(inputs), path, inputs)
    return model


@pytest.mark.network
def test_one_artifact_of_minilm_takes_texts_of_any_length(tmp_path):
    calls = [texts(1), texts(37), texts(5, 19, 2), texts(512)]
    model = check_open_artifact(MODELS["minilm"](tmp_path).path, calls, tmp_path, "--trials=4")

    with pytest.raises(tunery.InputError, match="513"):
        model.run(texts(513))


@pytest.mark.network
def test_the_hubs_quantised_minilm_is_as_near_its_float_model_as_in_onnxruntime(tmp_path):
    file, out = hub_minilm(tmp_path), tmp_path / "out"
    options = ["-o", out, "--trials=0", "--require-verified"]

    done = tunery_command(tmp_path / "home", "compile", file.path, *options)

    assert done.returncode == 0, done.stderr
    assert (out / "model.params").stat().st_size < 1.05 * file.path.stat().st_size
    model, original = tunery.load(out), onnxruntime.InferenceSession(file.original.path)
    for length, inputs in zip((7, 50, 128), file.tests, strict=False):
        inputs = {name: array[:, :length] for name, array in inputs.items()}
        (expected,), (ours,) = original.run(None, inputs), model.run(inputs).values()
        (exact,) = run_exactly(file.path, inputs).values()
        assert np.linalg.norm(ours - expected) <= 1.15 * np.linalg.norm(exact - expected)


@pytest.mark.network
def test_one_artifact_of_pp_ocr_reads_lines_of_any_width(tmp_path):
    calls = [ocr.printed(batch, 3, 48, width) for batch, width in [(1, 16), (3, 101), (1, 643)]]
    path = ocr.recognition(tmp_path)
    check_open_artifact(path, calls, tmp_path, "--trials=0", "--shape=?,3,48,?")

    sessions = tunery.InferenceSession(tmp_path / "out"), onnxruntime.InferenceSession(path)
    ours, theirs = (each.get_modelmeta().custom_metadata_map["character"] for each in sessions)
    assert ours == theirs and len(ours.splitlines()) > 6000


@pytest.mark.network
def test_silero_vad_streams_as_in_onnxruntime(tmp_path):
    """Its branch for 8 kHz does not fit a chunk of 16 kHz."""
    path = voice.silero_vad(tmp_path)
    shapes = ["--shape=input=1,576", "--shape=state=2,1,128"]
    options = ["-o", tmp_path / "out", "--trials=0", "--require-verified", *shapes]

    done = tunery_command(tmp_path / "home", "compile", path, *options)

    assert done.returncode == 0, done.stderr
    model = tunery.InferenceSession(tmp_path / "out/bundle.tar.gz")
    session, sound = onnxruntime.InferenceSession(path), voice.vowels(3)
    ours = theirs = np.zeros((2, 1, 128), np.float32)
    chances = []
    for start in range(0, len(sound) - 576, 512):
        chunk = {"input": sound[None, start : start + 576], "sr": np.array(16_000)}
        chance, ours = model.run(None, chunk | {"state": ours})
        expected, theirs = session.run(None, chunk | {"state": theirs})
        chances.append((chance.item(), expected.item()))
    found, expected = np.array(chances).T
    assert expected.min() < 0.1 and expected.max() > 0.5
    np.testing.assert_allclose(found, expected, atol=1e-4)
