"""Artifacts for other CPUs than this one, and their life on the aarch64 stand-in."""

import json
import sys

import numpy as np
import pytest

import tunery
from tests.awkward_model import awkward_model
from tests.compiling import Notebook, build, unverified
from tests.devices import ELF_MACHINES, preset, run_on_board
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tunery import InputError, TuneryError
from tunery_common.presets import PRESETS
from tunery_common.targets import read_targets
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.measuring.trial_data import trial_function
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense

CPU_PRESETS = [name for name, fields in PRESETS.items() if "gpu" not in fields]


@pytest.fixture
def layer(tmp_path):
    graph = Graph()
    y = graph.Gemm(graph.input("x", [24, 32]), graph.weights(32, 40), graph.weights(40))
    return graph.save(tmp_path / "m.onnx", graph.Sin(y)), graph.values


@pytest.mark.parametrize("name", CPU_PRESETS)
def test_every_cpu_preset_links_and_claims_no_verification(layer, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATH", "")  # No toolchain of the machine's helps.
    target, notebook = preset(name, threads=2), Notebook()

    artifact = build(*layer, tmp_path / "out", notebook, trials=None, target=target)

    header = (artifact / "model.so").read_bytes()[:20]
    assert header[:4] == b"\x7fELF" and header[18] == ELF_MACHINES[target.hardware.machine]
    manifest = json.loads((artifact / "manifest.json").read_text())
    verification = manifest["verification"]
    assert (verification["status"], verification["max_error"]) == ("not_run", None)
    assert verification["host_check"]["status"] == "passed" and manifest["latency_ms"] is None
    assert (notebook.summary.default, notebook.records) == (1, [])


def test_a_graph_that_is_wrong_on_the_worker_is_not_published_for_another_cpu(layer, tmp_path):
    path, inputs = layer
    np.savez(tmp_path / "x.npz", **inputs)
    np.savez(tmp_path / "y.npz", Sin1=np.ones((24, 40), np.float32))
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    with pytest.raises(TuneryError, match="built for the worker's CPU, disagrees"):
        build(path, inputs, tmp_path / "out", target=preset("graviton"), **samples)


def test_a_raspberry_pis_tile_fills_neons_registers_and_spills_none():
    task = Task(Dense(rows=96, depth=256, columns=192), preset("raspberry-pi-4"), calls=1)
    assembly = compile_kernel(trial_function(task.default), task.target).inspect_source("asm")
    loop = max(assembly.split("\n.LBB"), key=lambda block: block.count("fmla"))
    sums = {line.split()[1] for line in loop.splitlines() if "fmla" in line}
    assert len(sums) > 16 and all(".4s" in each for each in sums) and "Spill" not in loop


def test_the_operators_linker_is_called_and_its_failure_is_named(layer, tmp_path):
    def linked_by(*command):
        file = tmp_path / "targets.toml"
        file.write_text(f"[targets.own]\ncpu = 'x86-64'\nlinker = {json.dumps(command)}")
        named = read_targets(file)["own"]
        return build(*layer, tmp_path / "out", target=Target(named.hardware, 1, named.setup))

    artifact = linked_by("g++", "-Wl,-soname,linked by $g++")

    assert b"linked by $g++" in (artifact / "model.so").read_bytes()
    assert_matches_onnxruntime(tunery.load(artifact).run(layer[1]), *layer)
    with pytest.raises(TuneryError, match="Linking failed: error: no sysroot"):
        linked_by(sys.executable, "-c", "raise SystemExit('error: no sysroot')")


def test_a_board_tunes_verifies_and_runs_a_model_and_its_records_serve_without_it(lab, tmp_path):
    board, notebook = lab.board("cortex-a72"), Notebook()
    path, inputs = small_cnn(tmp_path / "m.onnx")
    target = lab.target(threads=2, preset="raspberry-pi-4")

    artifact = build(path, inputs, tmp_path / "out", notebook, trials=10, target=target)

    assert notebook.summary.trials == 10
    assert {(r.status, r.device) for r in notebook.records} == {("ok", str(board.address))}
    assert (notebook.verdict.status, notebook.verdict.device) == ("passed", str(board.address))
    assert run_on_board("cortex-a72", artifact, inputs).returncode == 0
    assert_matches_onnxruntime(dict(np.load(artifact / "y.npz")), path, inputs)
    with pytest.raises(InputError, match="built for aarch64-linux-gnu, but this machine is"):
        tunery.load(artifact)

    alone = build(path, inputs, tmp_path / "alone", notebook, target=preset("raspberry-pi-4", 2))
    assert notebook.summary.reused and notebook.verdict.status == "not_run"
    assert (alone / "model.so").read_bytes() == (artifact / "model.so").read_bytes()

    with pytest.raises(TuneryError, match=r"lacks the target's CPU features .*atomics"):
        build(path, inputs, tmp_path / "newer", target=lab.target(preset="graviton"))
    with pytest.raises(TuneryError, match="is aarch64, but the target is x86_64"):
        build(path, inputs, tmp_path / "other", target=lab.target(preset="x86-64-v3"))


def test_nan_spreads_and_sums_hold_on_arm(tmp_path):
    path, inputs, check = awkward_model(tmp_path / "m.onnx")
    artifact = unverified(path, inputs, tmp_path / "out", target=preset("raspberry-pi-4"))

    assert run_on_board("cortex-a72", artifact, inputs).returncode == 0

    check(np.load(artifact / "y.npz"))


def test_an_artifact_refuses_an_older_cpu_and_runs_on_its_own(layer, tmp_path):
    artifact = build(*layer, tmp_path / "out", target=preset("graviton"))

    refused = run_on_board("cortex-a53", artifact, layer[1])

    assert refused.returncode == 2
    assert "needs CPU features that this machine lacks: asimddp" in refused.stderr
    assert run_on_board("neoverse-n1", artifact, layer[1]).returncode == 0
    assert_matches_onnxruntime(dict(np.load(artifact / "y.npz")), *layer)
