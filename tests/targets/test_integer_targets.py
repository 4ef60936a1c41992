"""Each instruction set's integer kernels: natively where this CPU has it, and Arm's under qemu."""

import json

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, Notebook, build, unverified
from tests.devices import preset, run_on_board
from tests.graphs import small_cnn
from tests.quantised_graphs import assert_equal, integer_operators, run_exactly
from tunery import InputError
from tunery_common.host_cpu import cpu_features
from tunery_common.targets import read_targets
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.measuring.trial_data import trial_function
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense
from tunery_compiler.workloads.dtypes import DTypes

BYTES = Dense(
    rows=96,
    depth=256,
    columns=192,
    dtypes=DTypes(inputs="uint8", constants="int8", outputs="int32"),
)


def entry(tmp_path, text):
    (file := tmp_path / "targets.toml").write_text(f"[targets.own]\n{text}")
    return read_targets(file)["own"]


def features_of(artifact):
    return set(json.loads((artifact / "manifest.json").read_text())["target"]["features"])


@pytest.mark.parametrize(
    ("name", "small", "instruction", "register"),
    [
        ("x86-64-v3", False, "vpmaddwd", "ymm"),
        ("x86-64-v3", True, "vpmaddubsw", "ymm"),
        ("x86-64-v3-vnni", False, "{vex}\tvpdpbusd", "ymm"),
        ("x86-64-v4", False, "vpmaddwd", "zmm"),
        ("x86-64-v4", True, "vpmaddubsw", "zmm"),
        ("x86-64-v4-vnni", False, "vpdpbusd", "zmm"),
        ("raspberry-pi-4", False, "smlal", ".4s"),
        ("graviton", False, "sdot", ".4s"),
        ("graviton3", False, "usmmla", ".4s"),
    ],
)
def test_a_presets_inner_loop_has_its_instruction_and_spills_nothing(
    name, small, instruction, register
):
    task = Task(BYTES.model_copy(update={"small_weights": small}), preset(name), calls=1)
    assembly = compile_kernel(trial_function(task.default), task.target).inspect_source("asm")
    loop = max(assembly.split("\n.LBB"), key=lambda block: block.count(instruction))
    loop = loop[: loop.rindex(instruction)]
    uses = [line for line in loop.splitlines() if instruction in line]
    assert len(uses) >= 8 and all(register in line for line in uses)
    assert ("vpmaddubsw" in assembly) == small and "Spill" not in loop


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"])
def test_x86_presets_are_exact_or_refuse_this_cpu(name, tmp_path):
    (path, inputs), hardware = integer_operators(tmp_path / "m.onnx"), preset(name).hardware
    artifact = unverified(path, inputs, tmp_path / "out", target=preset(name, threads=2))
    assert features_of(artifact) == {*hardware.features, *hardware.extensions}
    if features_of(artifact) <= cpu_features():
        assert_equal(tunery.load(artifact).run(inputs), run_exactly(path, inputs))
    else:
        with pytest.raises(InputError, match="this machine lacks: ") as refusal:
            tunery.load(artifact)
        assert all(
            feature in refusal.value.message for feature in features_of(artifact) - cpu_features()
        )


@pytest.mark.parametrize(
    ("name", "cpu", "older", "lacking"),
    [
        ("raspberry-pi-4", "cortex-a72", None, None),
        ("graviton", "neoverse-n1", None, None),
        ("graviton3", "max", "neoverse-n1", "i8mm"),
    ],
)
def test_arm_presets_are_exact_under_qemu(name, cpu, older, lacking, tmp_path):
    path, inputs = integer_operators(tmp_path / "m.onnx")
    artifact = unverified(path, inputs, tmp_path / "out", target=preset(name))

    assert run_on_board(cpu, artifact, inputs).returncode == 0

    assert_equal(dict(np.load(artifact / "y.npz")), run_exactly(path, inputs))
    if older:
        refused = run_on_board(older, artifact, inputs)
        assert refused.returncode == 2 and f"machine lacks: {lacking}" in refused.stderr


def test_float_models_neither_need_extensions_nor_have_them_in_their_records(tmp_path):
    plain = Target(HOST.hardware.model_copy(update={"extensions": ()}), 1)
    extended = Target(HOST.hardware.model_copy(update={"extensions": ("avx_vnni",)}), 1)
    model, notebook = small_cnn(tmp_path / "m.onnx"), Notebook()
    build(*model, tmp_path / "first", notebook, trials=2, target=plain)
    tuned = notebook.summary.tuned

    artifact = build(*model, tmp_path / "second", notebook, target=extended)

    assert notebook.summary.reused == tuned > 0
    assert features_of(artifact) == set(plain.hardware.features)
    assert Task(BYTES, plain, 1).key != Task(BYTES, extended, 1).key


@pytest.mark.parametrize(
    ("text", "extensions"),
    [
        ('cpu = "skylake-avx512"', ()),
        ('cpu = "znver4"', ("avx512_vnni", "avx512_bf16")),
        ('cpu = "alderlake"', ("avx_vnni",)),
        ('cpu = "neoverse-v2"', ("i8mm",)),
        ('cpu = "neoverse-v2"\nextensions = []', ()),
        ('cpu = "generic"\nextensions = ["i8mm", "asimddp"]', ("asimddp", "i8mm")),
        ('preset = "x86-64-v4-vnni"\ncpu = "znver3"', ()),
    ],
)
def test_an_entry_has_its_cpus_extensions_unless_it_lists_others(tmp_path, text, extensions):
    assert entry(tmp_path, text).hardware.extensions == extensions


def test_an_extension_that_the_cpu_cannot_have_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'i8mm' is no extension of 'znver3'.*'avx_vnni'"):
        entry(tmp_path, 'cpu = "znver3"\nextensions = ["i8mm"]')


def test_a_worker_builds_a_queued_job_with_no_more_extensions_than_it_names(tmp_path):
    full, none = (entry(tmp_path, f'cpu = "znver4"\n{more}') for more in ("", "extensions = []"))
    assert full.narrowed_to(none.hardware) == none and full.narrowed_to(full.hardware) == full
    assert none.narrowed_to(full.hardware) is None
