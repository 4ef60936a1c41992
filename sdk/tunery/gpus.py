"""Detects this machine's GPU, through NVIDIA's driver."""

import ctypes
import importlib.util
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tunery.processes import module_command
from tunery.types import Gpu, GpuApi

DEVICE_TYPES: dict[GpuApi, int] = {"cuda": 2, "opencl": 4, "metal": 8}  # DLPack's.

_DRIVER = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # The attributes that give the compute capability.
_DETECTING_S = 60


def first_gpu() -> Gpu | None:
    """This starts CUDA, which a fork of this process then cannot use."""
    if (driver := _driver()) is None:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    )
    if failed:
        return None
    return Gpu(api="cuda", model=name.value.decode(), arch=f"sm_{major.value}{minor.value}")


def detect_gpu() -> Gpu | None:
    """The same, found by another process."""
    if _driver() is None:
        return None
    try:
        found = subprocess.run(module_command(__name__), capture_output=True, timeout=_DETECTING_S)
    except subprocess.TimeoutExpired:
        return None
    return Gpu.model_validate_json(found.stdout) if found.stdout else None


def cuda_package_files(name: str) -> Iterator[Path]:
    """Where NVIDIA's Python packages have put a file of the CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else None
    return filter(Path.exists, (Path(folder, "cu13", name) for folder in folders or ()))


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        return None


if __name__ == "__main__" and (_gpu := first_gpu()):
    print(_gpu.model_dump_json())
