"""No command overwrites a file of the user's, or passes over samples."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tunery
from tests.graphs import Graph
from tests.mxnet_models.cases import CASES
from tests.records import record
from tunery.arrays import read_npz, write_npz
from tunery_common.record_files import as_line
from tunery_compiler import RecordFile, apply_history_best, build, import_model, library

QUICK = "--trials=0", "--threads=1"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    graph = Graph()
    y = graph.Relu(graph.input("x", [3, 4], declared=["n", 4]), output="y")
    write_npz(tmp_path / "x.npz", graph.values)
    return graph.save(tmp_path / "m.onnx", y)


def built(model, folder):
    imported = import_model(model, shapes={"x": [3, 4]}, threads=1)
    return build(imported, apply_history_best(imported, RecordFile(folder / "none")), folder)


@pytest.mark.parametrize("is_remote", [False, True])
def test_compile_refuses_before_any_job(is_remote, command, closed_port, tmp_path):
    shutil.copy(CASES["module"].symbol, "model-symbol.json")
    shutil.copy(CASES["module"].params, "model.params")
    Path("out/graviton").mkdir(parents=True)
    for name in ("manifest.json", "out/graviton/report.html"):
        Path(name).write_text("{}")
    before = files_in(tmp_path)
    start = "compile", "model-symbol.json", "model.params"
    start += (f"--server=http://127.0.0.1:{closed_port}",) * is_remote

    status, _, said = command(*start, "-o", ".")
    assert status == 2 and "'model.params', 'manifest.json' would be overwritten" in said
    status, _, said = command(*start, "-o", "out", "--target=host", "--target=graviton")
    assert status == 2 and "out/graviton/report.html" in said and "another folder" in said
    assert files_in(tmp_path) == before


def test_compile_and_download_go_to_one_folder_again_and_an_npz_is_the_samples(command, model):
    status, first, said = command("compile", model, "x.npz", "-o", ".", *QUICK, "--json")
    assert status == 0 and first["verification"]["inputs"] == "samples", said
    status, second, _ = command("compile", model, "--shape=5,4", "-o", ".", *QUICK, "--json")
    assert status == 0 and tunery.load(".").inputs[0].shape == [5, 4]

    for job, only in [(first, "report.html"), (second, "report.html"), (first, "graph.json")]:
        for folder in (".", "part"):
            assert command("download", job["id"], "-o", folder, "--only", only)[0] == 0
    assert command("download", first["id"], "-o", "part")[0] == 0
    assert len(files_in("part")) == 7 and tunery.load("part").inputs[0].shape == [3, 4]
    assert command("bench", "part", model, "x.npz", "--duration=0")[0] == 0

    Path("part/report.html").write_text("mine")
    before = files_in("part")
    status, _, said = command("download", second["id"], "-o", "part")
    assert status == 2 and "part/report.html" in said and files_in("part") == before
    assert command("download", second["id"], "-o", "part", "--only=bundle.tar.gz")[0] == 0


def test_an_npz_is_used_or_refused(command, model):
    write_npz(Path("y.npz"), {"y": read_npz(Path("x.npz"))["x"] - 5})
    np.save("x.npy", np.ones(3))
    for arguments, words in [
        (["compile", model, "x.npz", "y.npz", "-o", "out"], "which of 'x.npz', 'y.npz'"),
        (["compile", model, "y.npz", "--sample-inputs=x.npz", "-o", "out"], "arrays in 'y.npz'"),
        (["compile", model, "x.npy", "-o", "out"], "arrays in 'x.npy'"),
        (["compile", "x.npz", "-o", "out"], "Add the model's files"),
        (["inspect", model, "x.npz"], "arrays in 'x.npz'"),
    ]:
        status, _, said = command(*arguments)
        assert status == 2 and words in said
    everything = model, "x.npz", "y.npz"
    status, _, said = command("compile", *everything, "--sample-outputs=y.npz", "-o", "out", *QUICK)
    assert status == 1 and "sample outputs" in said


def test_run_overwrites_only_an_earlier_result(command, model, tmp_path):
    built(model, tmp_path / "out")
    Path("link.npz").symlink_to("x.npz")
    Path("model.npz").symlink_to("m.onnx")
    Path("hard.npz").hardlink_to("x.npz")
    Path("weights.npz").hardlink_to("out/model.params")
    before = files_in(tmp_path)
    for words, names in {
        "holds the inputs": ["x.npz", "out/../x.npz", "link.npz", "hard.npz"],
        "is the artifact's": ["out/model.so", "out/records.jsonl", "weights.npz"],
        "is no .npz file": ["m.onnx", "model.npz"],
    }.items():
        for name in names:
            status, _, said = command("run", "out", "--inputs=x.npz", "--outputs", name)
            assert status == 2 and f"{name} {words}" in said
    assert files_in(tmp_path) == before

    Path("empty").touch()
    Path("cut.npz").write_bytes(b"PK")
    for name in ["y.npz", "results", "empty", "cut.npz", "out/y.npz"] * 2:
        assert command("run", "out", "--inputs=x.npz", "--outputs", name)[0] == 0
        assert (read_npz(Path(name))["y"] == np.maximum(read_npz(Path("x.npz"))["x"], 0)).all()


def test_an_export_replaces_only_records(command, model):
    Path("data.jsonl").write_text('{"text": "mine"}\n')
    for path in (model, Path("data.jsonl")):
        before = path.read_bytes()
        status, _, said = command("records", "export", "-o", path)
        assert status == 2 and path.name in said and path.read_bytes() == before
    Path("one.jsonl").write_text(as_line(record(1, 1.0)))
    assert command("records", "export", "-o", "all.jsonl")[0] == 0
    assert command("records", "import", "one.jsonl")[0] == 0
    assert [command("records", "export", "-o", "all.jsonl")[0] for _ in range(2)] == [0, 0]
    assert len(RecordFile("all.jsonl").records) == 1


def test_the_library_spares_its_record_file_and_keeps_a_build_that_meets_a_late_file(
    model, tmp_path, monkeypatch
):
    for _ in range(2):
        built(model, out := tmp_path / "out")
    RecordFile(out / "records.jsonl").add(record(1, 1.0))
    before = files_in(tmp_path)
    with pytest.raises(tunery.ConflictError, match=r"out/records\.jsonl"):
        built(model, out)
    assert files_in(tmp_path) == before

    verify = library.verify

    def beside_the_user(*arguments):
        (tmp_path / "late/model.params").write_text("mine")
        verify(*arguments)

    monkeypatch.setattr(library, "verify", beside_the_user)
    with pytest.raises(tunery.ConflictError, match=r"late/model\.params") as raised:
        built(model, tmp_path / "late")
    assert files_in(tmp_path / "late") == {tmp_path / "late/model.params": b"mine"}
    kept = raised.value.message.partition("The new files are in ")[2].removesuffix(".")
    assert tunery.load(kept).run({"x": np.ones((3, 4), np.float32)})["y"].sum() == 12
