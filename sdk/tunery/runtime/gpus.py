"""Checks this machine's GPU, and loads the libraries that drive it. A CPU's model needs none."""

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path

from tunery.documents import Gpu
from tunery.errors import InputError, last_line
from tunery.hardware.gpus import cuda_package_files, first_gpu

_CUDA_RUNTIME = "libcudart.so.13"


def prepare_gpu(wanted: Gpu) -> None:
    """Without the apache-tvm package, the runtime takes TVM's libraries from the bundle."""
    load_tvm_runtime()
    if wanted.api == "cuda" and (problem := _cuda_problem(wanted)):
        message = f"The artifact {problem}. Compile it for this host."
        raise InputError("incompatible_artifact", message)


def _cuda_problem(wanted: Gpu) -> str | None:
    if (own := first_gpu()) is None:
        return f"needs an NVIDIA GPU ({wanted.arch}), and this machine has none that works"
    if not own.can_run(wanted):
        return f"was built for {wanted.arch}, but this machine's {own.model} is {own.arch}"
    if cause := load_cuda_runtime():
        return f"needs CUDA 13's runtime, which Tunery's `cuda` extra installs ({cause})"
    return None


@functools.cache
def load_tvm_runtime() -> None:
    """If it is installed. Importing `tvm` itself takes seconds."""
    if libraries := _tvm_libraries():
        importlib.import_module("tvm_ffi")
        ctypes.CDLL(str(libraries / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)


@functools.cache
def load_cuda_runtime() -> str | None:
    """Returns why it cannot be loaded, if so. It does not start CUDA."""
    load_tvm_runtime()
    try:
        try:
            ctypes.CDLL(_CUDA_RUNTIME)
        except OSError:
            ctypes.CDLL(str(next(cuda_package_files(f"lib/{_CUDA_RUNTIME}"), _CUDA_RUNTIME)))
        if libraries := _tvm_libraries():
            ctypes.CDLL(str(libraries / "libtvm_runtime_cuda.so"))
    except OSError as error:
        return last_line(error)
    return None


def _tvm_libraries() -> Path | None:
    package = importlib.util.find_spec("tvm")
    return Path(package.origin).with_name("lib") if package and package.origin else None
