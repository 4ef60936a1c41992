"""The programs that a build runs: a linker, and NVIDIA's compiler."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from tunery.errors import TuneryError, last_line
from tunery.hardware.gpus import cuda_package_files
from tunery_compiler.target import Target

_ZIG = str(Path(ziglang.__file__).with_name("zig"))
_LLD = (_ZIG, "ld.lld", "-shared")
_LINKED = "model.so"
_LLD_MACHINES = {"aarch64": "aarch64linux", "x86_64": "elf_x86_64"}


def link(objects: Sequence[bytes], target: Target) -> bytes:
    """A shared library."""
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), [f"kernel{number}.o" for number in range(len(objects))]
        for file, code in zip(files, objects, strict=True):
            (folder / file).write_bytes(code)
        _run(_link_command(files, target, folder), folder, "link", "Linking")
        return _output(folder / _LINKED, "link")


def _link_command(files: list[str], target: Target, folder: Path) -> list[str]:
    if target.setup.linker:
        return [*target.setup.linker, "-shared", "-o", _LINKED, *files, "-lm"]
    # With no C library: the process that loads the result has one.
    machine, triple = target.hardware.machine, target.hardware.triple
    if triple.endswith("macos"):
        options = f"-dynamic -target {machine}-macos -fno-compiler-rt -fno-ubsan-rt -fstrip"
        options += f" -fallow-shlib-undefined -install_name model.so -femit-bin={_LINKED}"
        return [_ZIG, "build-lib", *options.split(), *files]
    needed = ["libc.so", "libm.so"] if triple.endswith("android") else []
    for name in needed:  # Android searches only the libraries that are named. Empty ones will do.
        empty = ["-m", _LLD_MACHINES[machine], "-soname", name, "-o", name, os.devnull]
        _run([*_LLD, *empty], folder, "link", "Linking")
    return [*_LLD, "--strip-debug", "-Bsymbolic-functions", "-o", _LINKED, *files, *needed]


def compile_cuda(source: str, target: Target) -> bytes:
    """A fatbin, with machine code for the target's architecture and PTX for later ones."""
    assert target.hardware.gpu and target.hardware.gpu.arch
    arch = target.hardware.gpu.arch
    virtual = arch.replace("sm", "compute")
    with tempfile.TemporaryDirectory() as name:
        Path(name, "kernels.cu").write_text(source)
        code = f"-gencode=arch={virtual},code=[{arch},{virtual}]"
        command = [find_nvcc(target), "-fatbin", "-O3", "-w", code, "-o", "kernels", "kernels.cu"]
        try:
            _run(command, Path(name), "nvcc", "Compiling with nvcc")
        except TuneryError as error:
            if "host compiler" in error.message:
                raise TuneryError(error.code, f"{error} It needs g++ on the worker.") from None
            raise
        return _output(Path(name, "kernels"), "nvcc")


def find_nvcc(target: Target) -> str:
    found = target.setup.nvcc or shutil.which("nvcc") or next(cuda_package_files("bin/nvcc"), None)
    if found is None:
        raise TuneryError(
            "nvcc_missing",
            "Building for CUDA needs NVIDIA's nvcc on the worker. "
            "Put it on the PATH, or install Tunery with its `cuda` extra.",
        )
    return str(found)


def _run(command: Sequence[str], folder: Path, tool: str, doing: str) -> None:
    caches = {name: str(folder) for name in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")}
    program = os.path.abspath(shutil.which(command[0]) or command[0])  # noqa: PTH100
    try:
        done = subprocess.run(
            [program, *command[1:]], cwd=folder, env=os.environ | caches, capture_output=True
        )
    except OSError as error:
        raise TuneryError(f"compiler_{tool}_failed", f"{doing} failed: {error}") from error
    if done.returncode:
        lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        # A compiler's last line only counts its errors.
        cause = next((line for line in lines if "error" in line.lower()), "\n".join(lines))
        raise TuneryError(f"compiler_{tool}_failed", f"{doing} failed: {last_line(cause)}")


def _output(path: Path, tool: str) -> bytes:
    if not path.is_file():
        raise TuneryError(f"compiler_{tool}_failed", f"The target's {tool} program wrote no file.")
    return path.read_bytes()
