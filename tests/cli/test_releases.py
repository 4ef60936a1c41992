"""Releases with no server: each command works on the same home."""

import json
import shutil

import numpy as np

import tunery
from tests.graphs import Graph


def test_a_release_is_made_gated_fetched_and_rolled_back(command, tmp_path):
    for factor in (1, 2):
        graph = Graph()
        y = graph.Mul(graph.input("x", [2]), float(factor), output="y")
        graph.save(tmp_path / f"times{factor}.onnx", y)
    shutil.copy(tmp_path / "times1.onnx", tmp_path / "renamed.onnx")

    def compiled(name, *more):
        return command("compile", name, "-o", "built", "--release=fraud", "--json", *more)

    def factor_of(name):
        assert command("download", name, "-o", "out")[0] == 0
        return tunery.load(tmp_path / "out").run({"x": np.ones(2, "float32")})["y"][0]

    assert compiled("times1.onnx")[1]["release_version"] == 1
    status, held, said = compiled("times2.onnx", "--min-speedup=1e6")
    assert (status, held["cache"], factor_of("fraud")) == (3, "miss", 1) and "gate failed" in said
    assert command("releases", "promote", "fraud", held["id"])[0] == 3
    assert "failed: the speed-up" in command("jobs", held["id"])[1]

    status, job, _ = compiled("times2.onnx", "--require-verified")
    assert (status, job["cache"], job["release_version"]) == (0, "hit", 2)
    assert [factor_of(name) for name in ("fraud", "fraud@1", held["id"])] == [2, 1, 2]

    assert "fraud@1 (current)" in command("releases", "rollback", "fraud")[1]
    assert command("gc", "--older-than=0", "--json")[1]["jobs"] == 1
    assert [factor_of(name) for name in ("fraud", "fraud@2")] == [1, 2]
    status, _, said = command("releases", "rollback", "fraud")
    assert status == 2 and "no earlier version" in said

    assert command("releases", "promote", "fraud", job["id"], "--json")[1]["version"] == 3
    renamed = compiled("renamed.onnx")[1]
    assert (renamed["cache"], renamed["model_name"]) == ("hit", "renamed.onnx")
    listed = command("releases", "list")[1].splitlines()[1].split()
    assert listed[:4] == ["fraud", "4", "renamed.onnx", "host"]
    assert "rolled back from 2" in command("releases", "list", "fraud")[1].splitlines()[3]
    assert "http" not in json.dumps(command("releases", "show", "fraud", "--json")[1])

    assert command("releases", "delete", "fraud")[0] == 2
    assert "removed: 1, 2, 3. Kept: 4." in command("releases", "prune", "fraud", "--keep=0")[1]
    assert command("releases", "delete", "fraud")[0] == 0
    status, _, said = command("download", "fraud", "-o", "out")
    assert status == 2 and "no release 'fraud'" in said


def test_a_bad_name_is_refused_before_any_work(command, tmp_path):
    (tmp_path / "m.onnx").touch()
    for name in ("", "fraud@3", "../x"):
        status, _, said = command("compile", "m.onnx", "-o", "out", f"--release={name}")
        assert status == 2 and f"{name!r} is no name for a release" in said
    assert not (tmp_path / "home").exists()
