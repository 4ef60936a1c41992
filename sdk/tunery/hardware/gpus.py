"""Detects this machine's GPU, through NVIDIA's driver."""

import ctypes
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from tunery.documents import Gpu, GpuApi

DEVICE_TYPES: dict[GpuApi, int] = {"cuda": 2, "opencl": 4, "metal": 8}  # DLPack's.

_DRIVER = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # The attributes that give the compute capability.


def first_gpu() -> Gpu | None:
    """This starts CUDA, which a fork of this process then cannot use."""
    if (driver := load_driver()) is None:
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


def cuda_package_files(name: str) -> Iterator[Path]:
    """Where NVIDIA's Python packages have put a file of the CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else None
    return filter(Path.exists, (Path(folder, "cu13", name) for folder in folders or ()))


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        return None
