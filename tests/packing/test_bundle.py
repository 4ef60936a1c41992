"""Bundles, on hosts that have neither TVM nor Tunery."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.commands import tunery_command
from tests.compiling import HOST, Notebook, packed, source_of
from tests.devices import BOARD, preset
from tests.documents import example
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.programs import needs
from tests.sized_models import sized_source
from tests.tar_files import untar
from tunery import InputError
from tunery.arrays import read_npz, write_npz
from tunery.documents import OpenSize
from tunery_cli.runtime_folders import fill_runtime_folder
from tunery_common.runtimes import runtime_for
from tunery_common.settings import Settings
from tunery_common.versions import ffi_version, tvm_version
from tunery_compiler.target import Target

ODD = 'é "quoted"\\\n*/ ??/ {{7}}'
UV = Path(sys.executable).with_name("uv")
PYTHON_STEPS = example("bundle.md#deploying-a-bundle")
CPP_STEPS = example("bundle.md#from-c")
FILLING = example("bundle.md#runtimes-for-other-targets")
QEMU = [BOARD / "qemu-aarch64", "-L", BOARD / "root"]
ARM_PYTHON_RUNNER = [*QEMU, BOARD / "root/usr/bin/python3.11", "run.py"]
ARM_CPP_BUILD = f"aarch64-linux-gnu-{CPP_STEPS.splitlines()[1]}"
# As the first release's manual has it. Today's command is tested with the manual.
RELEASED_CPP_BUILD = (
    "g++ -std=c++17 -O2 cpp/main.cc -I runtime/include -L runtime/lib -ltvm_ffi -ldl "
    "-Wl,-rpath,'$ORIGIN/runtime/lib' -o run_model"
)


class Bundle:
    """Of a model with open and fixed shapes, several types, and a size that depends on data."""

    def __init__(self, folder, target, runtime):
        graph = Graph()
        x = graph.input(ODD, [2, 24], declared=["rows", 24])
        ids = graph.input("file", [3], "int64", values=[0, 7, 3])
        product = graph.MatMul(x, graph.weights(24, 40), output=f"{ODD}.out")
        signs = graph.Greater(graph.Gather(graph.weights(8, 5), ids), 0.0)
        self.model = graph.save(folder / "m.onnx", product, signs, graph.NonZero(signs))
        self.cases = [graph.values | {ODD: graph.weights(rows, 24)} for rows in (2, 64, 7, 0)]
        self.cases[2][ODD] = np.asfortranarray(self.cases[2][ODD])
        rows = OpenSize(name="rows", typical=4, max=20)
        sets = [sized_source(self.model, graph.values, **{ODD: [rows, 24]}).inputs]
        sets += [source_of(self.model, case).inputs for case in self.cases[:2]]
        source = replace(source_of(self.model, graph.values), shape_sets=sets)
        self.archive = packed(source, folder / "out", Notebook(), target, runtime) / "bundle.tar.gz"

    def unpack(self, folder):
        return untar(self.archive, folder)

    def check_python(self, command, folder, **variables):
        def run(inputs):
            write_npz(folder / "x.npz", inputs)
            files = "--inputs=x.npz", "--outputs=y.npz"
            return finished([*command, *files], folder, **variables)

        for inputs in self.cases:
            assert (done := run(inputs)).returncode == 0, done.stderr
            assert_matches_onnxruntime(read_npz(folder / "y.npz"), self.model, inputs)
        return run

    def check_cpp(self, command, folder, **variables):
        def run(inputs):
            for number, array in enumerate(inputs.values()):
                np.save(folder / f"x{number}.npy", array)
            return finished(
                [*command, ".", *(f"x{n}.npy" for n in range(len(inputs)))], folder, **variables
            )

        for inputs in self.cases:
            assert (done := run(inputs)).returncode == 0, done.stderr
            names = f"{ODD}.out", "Greater2", "NonZero3"
            outputs = {name: np.load(folder / f"output{n}.npy") for n, name in enumerate(names)}
            assert_matches_onnxruntime(outputs, self.model, inputs)
            assert f"output0.npy: {ODD}.out" in done.stdout
        return run

    def misfits(self):
        """Inputs, and the words of their refusal."""
        good = self.cases[0]
        yield good | {"file": np.array([0, 8, 3])}, "Gather node 'Gather1'"
        yield good | {"file": good["file"].astype(np.float64)}, "The model takes"
        yield good | {ODD: good[ODD].reshape(24, 2)}, "The model takes"
        yield good | {ODD: np.ones((21, 24), np.float32)}, "must be from 0 to 20"
        yield {ODD: good[ODD]}, "'file'"


def finished(command, folder, **variables):
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def shell(steps, folder, **variables):
    done = finished(["/bin/sh", "-ec", steps], folder, **variables)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    target = Target(HOST.hardware, threads=2)
    return Bundle(tmp_path_factory.mktemp("own"), target, runtime_for(target.named, Path()))


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    home, target = tmp_path_factory.mktemp("arm"), preset("raspberry-pi-5", threads=2)
    assert runtime_for(target.named, home) is None
    done = tunery_command(home, *FILLING.split()[1:])
    assert done.returncode == 0, done.stderr
    return Bundle(home, target, runtime_for(target.named, home))


def test_it_holds_the_artifact_and_a_licence_for_each_library(own, tmp_path):
    folder = own.unpack(tmp_path)
    for file in set(own.archive.parent.iterdir()) - {own.archive}:
        assert (folder / file.name).read_bytes() == file.read_bytes()
    libraries = sorted(path.name for path in folder.glob("runtime/lib/*"))
    assert libraries == ["libtunery.so", "libtvm_ffi.so", "libtvm_runtime.so"]
    for name in (
        "tvm/LICENSE",
        "tvm/NOTICE",
        "tvm-ffi/LICENSE",
        "tvm-ffi/NOTICE",
        "libbacktrace/LICENSE",
    ):
        assert "Copyright" in (folder / "runtime/licenses" / name).read_text()
    assert CPP_STEPS.splitlines()[1] in (folder / "README.md").read_text()


@pytest.mark.network
def test_run_py_needs_only_its_requirements_and_refuses_what_does_not_fit(own, tmp_path):
    subprocess.run(
        [UV, "venv", "--quiet", f"--python={sys.executable}", tmp_path / "venv"], check=True
    )
    shutil.copytree(own.archive.parent, tmp_path / "out")
    write_npz(tmp_path / "x.npz", own.cases[0])
    path = {"PATH": f"{tmp_path / 'venv/bin'}:{os.defpath}", "VIRTUAL_ENV": str(tmp_path / "venv")}
    shell(f'pip() {{ {UV} pip "$@"; }}\n{PYTHON_STEPS}', tmp_path, **os.environ | path)
    python, folder = tmp_path / "venv/bin/python", tmp_path / "model"
    assert all(
        finished([python, "-c", f"import {n}"], tmp_path).returncode
        for n in ("tvm", "tvm_ffi", "tunery")
    )

    run = own.check_python([python, "run.py"], folder)

    for inputs, words in own.misfits():
        assert (done := run(inputs)).returncode == 2 and words in done.stderr
    two_at_once = "import run; [run.Model(folder) for folder in ('.', '../second')]"
    own.unpack(tmp_path / "second")
    assert finished([python, "-c", two_at_once], folder).returncode == 0
    (folder / "model.params").write_bytes((folder / "model.params").read_bytes()[:-1] + b"?")
    assert "model.params does not match" in run(own.cases[0]).stderr


def test_run_py_overwrites_only_an_earlier_result(own, tmp_path):
    folder = own.unpack(tmp_path)
    write_npz(folder / "x.npz", own.cases[0])
    (folder / "link.npz").symlink_to("x.npz")
    for name, original in {"hard.npz": "x.npz", "code.npz": "run.py"}.items():
        (folder / name).hardlink_to(folder / original)

    def run(outputs):
        return finished([sys.executable, "run.py", "--inputs=x.npz", "--outputs", outputs], folder)

    for name in ("x.npz", "link.npz", "hard.npz", "records.jsonl", "model.params", "code.npz"):
        before = (folder / name).read_bytes()
        assert (done := run(name)).returncode == 2 and f"Error: {name} " in done.stderr
        assert (folder / name).read_bytes() == before
    assert [run("results").returncode for _ in range(2)] == [0, 0]


def test_the_cpp_example_builds_and_runs_with_no_python(own, tmp_path):
    folder = own.unpack(tmp_path / "model")
    shell(RELEASED_CPP_BUILD, folder, PATH=os.environ["PATH"])
    folder = folder.rename(tmp_path / "moved")

    run = own.check_cpp(["./run_model"], folder)

    for inputs, words in own.misfits():
        assert (done := run(inputs)).returncode == 1 and words in done.stderr

    assert run(own.cases[0]).returncode == 0
    first, last = folder / "output0.npy", folder / "output2.npy"
    for put_there, words in [
        (lambda: last.hardlink_to(folder / "x1.npy"), "output2.npy is an input"),
        (lambda: last.symlink_to("x0.npy"), "output2.npy is an input"),
        (lambda: last.symlink_to("model.params"), "output2.npy is not from an earlier run"),
        (lambda: np.save(last, np.ones(3)), "output2.npy is not from an earlier run"),
    ]:
        first.unlink(missing_ok=True)
        last.unlink()
        put_there()
        before, done = last.read_bytes(), run(own.cases[0])
        assert done.returncode == 1 and words in done.stderr
        assert last.read_bytes() == before and not first.exists()


@pytest.fixture
def site(tmp_path):
    """The only package that an Arm host needs."""
    (folder := tmp_path / "site").mkdir()
    for package in (BOARD / "site").glob("numpy*"):
        (folder / package.name).symlink_to(package)
    return folder


@pytest.mark.network
def test_an_aarch64_bundle_runs_under_qemu_and_refuses_other_cpus(for_arm, site, tmp_path):
    folder, command = for_arm.unpack(tmp_path / "model"), ARM_PYTHON_RUNNER

    for_arm.check_python(command, folder, PYTHONPATH=str(site), QEMU_CPU="neoverse-n1")

    files = "--inputs=x.npz", "--outputs=y.npz"
    older = finished([*command, *files], folder, PYTHONPATH=str(site), QEMU_CPU="cortex-a53")
    assert older.returncode == 2 and "this machine lacks: " in older.stderr
    assert "is for aarch64-linux-gnu" in finished([sys.executable, "run.py", *files], folder).stderr


@pytest.mark.network
@needs("aarch64-linux-gnu-g++")
def test_the_cpp_example_runs_under_qemu(for_arm, tmp_path):
    folder = for_arm.unpack(tmp_path)
    shell(ARM_CPP_BUILD, folder, PATH=os.environ["PATH"])
    command = [*QEMU, "./run_model"]
    for_arm.check_cpp(command, folder, QEMU_CPU="neoverse-n1")
    assert (
        "this machine lacks: "
        in finished([*command, ".", "x0.npy", "x1.npy"], folder, QEMU_CPU="cortex-a53").stderr
    )


@pytest.mark.network
@needs("aarch64-linux-gnu-g++")
def test_both_runners_refuse_a_cpu_without_an_extension_that_is_used(for_arm, site, tmp_path):
    graph, target = Graph(), preset("graviton3")
    x = graph.input("x", [4, 16], "uint8", values=np.full((4, 16), 255))
    path = graph.save(tmp_path / "m.onnx", graph.MatMulInteger(x, np.full((16, 8), -128, np.int8)))
    runtime = runtime_for(target.named, for_arm.model.parent)
    out = packed(source_of(path, graph.values), tmp_path / "out", Notebook(), target, runtime)
    folder = untar(out / "bundle.tar.gz", tmp_path / "model")
    shell(ARM_CPP_BUILD, folder, PATH=os.environ["PATH"])
    write_npz(folder / "x.npz", graph.values)
    np.save(folder / "x.npy", graph.values["x"])

    for command in (
        [*ARM_PYTHON_RUNNER, "--inputs=x.npz", "--outputs=y.npz"],
        [*QEMU, "./run_model", ".", "x.npy"],
    ):
        older, newer = (
            finished(command, folder, PYTHONPATH=str(site), QEMU_CPU=cpu)
            for cpu in ("neoverse-n1", "max")
        )
        assert older.returncode > 0 and "i8mm" in older.stderr and newer.returncode == 0

    for sums in (*read_npz(folder / "y.npz").values(), np.load(folder / "output0.npy")):
        assert (sums == 16 * 255 * -128).all()


def test_a_named_folder_is_filled_from_wheels_and_takes_only_the_right_ones(tmp_path):
    (file := tmp_path / "targets.toml").write_text("[targets.graviton]\nruntime = 'arm'")
    settings = Settings(TUNERY_HOME=str(tmp_path), TUNERY_TARGETS=str(file))

    def fill(machine=183, version=None, code=b""):
        with zipfile.ZipFile(tmp_path / "both.whl", "w") as wheel:
            wheel.writestr(f"apache_tvm-{version or tvm_version()}.dist-info/METADATA", "")
            wheel.writestr(f"apache_tvm_ffi-{ffi_version()}.dist-info/licenses/LICENSE", "")
            for name in ("tvm/lib/libtvm_runtime.so", "tvm_ffi/lib/libtvm_ffi.so"):
                wheel.writestr(name, bytes(18) + bytes([machine]) + code)
        fill_runtime_folder(settings, "graviton", [tmp_path / "both.whl"])

    def found():
        return runtime_for(settings.targets["graviton"], tmp_path / "home")

    for fault, words in (({"machine": 62}, "not for aarch64"), ({"version": "0.26"}, "not among")):
        with pytest.raises(InputError, match=words):
            fill(**fault)
    with pytest.raises(InputError, match=r"lacks runtime\.json.*tunery runtime graviton"):
        found()
    fill(code=b"an earlier build")
    fill()
    assert found()["lib/libtvm_runtime.so"] == tmp_path / "arm/lib/libtvm_runtime.so"
    assert len(found()) == 3
    (library := found()["lib/libtvm_ffi.so"]).write_bytes(b"the operator's own build")
    with pytest.raises(InputError, match=r"arm/lib/libtvm_ffi\.so' would be overwritten"):
        fill(code=b"a later build")
    assert library.read_bytes() == b"the operator's own build"
    assert found()["lib/libtvm_runtime.so"].stat().st_size == 19
    (stamp := tmp_path / "arm/runtime.json").write_text(stamp.read_text().replace("0.", "9."))
    with pytest.raises(InputError, match="is another's"):
        found()
    with pytest.raises(InputError, match="publishes no runtime for 'metal'"):
        fill_runtime_folder(settings, "metal", [])
