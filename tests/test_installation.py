"""Plain pip, outside the checkout, on a machine with no compiler."""

import shutil
import sys

import numpy as np
import pytest

from tests.devices import ELF_MACHINES
from tests.graphs import assert_matches_onnxruntime, small_cnn
from tests.repository import run, snapshot


def compile_and_run(environment, folder):
    folder.mkdir()
    path, inputs = small_cnn(folder / "m.onnx")
    np.savez(folder / "x.npz", **inputs)
    # The path holds the new environment alone: no cc, no ld.
    variables = {"PATH": str(environment / "bin"), "HOME": str(folder)}
    run("tunery", "compile", "m.onnx", "-o", "out", "--trials=3", env=variables, cwd=folder)
    run("tunery", "run", "out", "--inputs=x.npz", "--outputs=y.npz", env=variables, cwd=folder)
    assert_matches_onnxruntime(dict(np.load(folder / "y.npz")), path, inputs)
    return lambda *arguments: run("tunery", *arguments, env=variables, cwd=folder)


@pytest.mark.network
@pytest.mark.timeout(900)
def test_a_git_url_and_a_wheel_both_install_a_working_command(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    repository, environment = snapshot(tmp_path / "repository"), tmp_path / "venv"
    run(sys.executable, "-m", "venv", environment)
    pip = environment / "bin/pip"
    try:
        # uv unpacks the declared dependencies faster than pip, which still checks each of them.
        declared = "--requirements", repository / "pyproject.toml"
        run(sys.executable, "-m", "uv", "pip", "install", "--python", environment, *declared)
        run(pip, "install", "--no-compile", f"git+{repository.as_uri()}")
        compile_and_run(environment, tmp_path / "from-git")

        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", repository)
        run(pip, "uninstall", "--yes", "tunery")
        shutil.rmtree(repository)
        run(pip, "install", *(tmp_path / "dist").glob("tunery-*.whl"))
        tunery = compile_and_run(environment, tmp_path / "from-wheel")

        tunery("compile", "m.onnx", "-o", tmp_path / "pi", "--target=raspberry-pi-4")
        assert (tmp_path / "pi/model.so").read_bytes()[18] == ELF_MACHINES["aarch64"]
    finally:
        shutil.rmtree(environment)  # Over a gigabyte, which pytest would keep.
