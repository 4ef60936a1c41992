"""TVM's runtime library, used without the `tvm` package and around its traps.

It runs what is not an artifact yet, and artifacts on other machines' devices.
"""

import ctypes
import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Any

from tunery.arrays import Array, aligned_empty
from tunery.documents import Gpu
from tunery.hardware.gpus import DEVICE_TYPES
from tunery.native.library import own_library
from tunery.runtime.gpus import load_tvm_runtime

_CPU, _POOLED_ALLOCATOR = 1, 2


@functools.cache
def ffi() -> Any:
    """`tvm_ffi`, with the runtime loaded. Importing `tvm` itself takes seconds."""
    import tvm_ffi

    load_tvm_runtime()
    # So kernels are timed on the threads that will run them. TVM's own pool hangs after a fork.
    loop = own_library().tunery_parallel_loop
    ctypes.CDLL(None).TVMFFIEnvModRegisterContextSymbol(b"__TVMBackendParallelLaunch", loop)
    return tvm_ffi


def use_threads(threads: int) -> int:
    """For this process's kernels. It returns their count, which the cores may limit."""
    ffi()
    return own_library().tunery_use_threads(threads)


def open_library(code: bytes) -> Any:
    # The dynamic loader answers a path that it has open with the old code, so the path must
    # follow the content. A private copy also survives the original being overwritten.
    with tempfile.TemporaryDirectory(prefix="tunery-") as folder:
        path = Path(folder, f"{hashlib.sha256(code).hexdigest()}.so")
        path.write_bytes(code)
        return ffi().load_module(str(path))


def start_machine(library: Any, gpu: Gpu | None = None) -> Any:
    """Its tensors lie on the first of its devices, and the last must be the CPU."""
    machine, kinds = library["vm_load_executable"](), [DEVICE_TYPES[gpu.api]] if gpu else []
    machine["vm_initialization"](
        *(n for kind in (*kinds, _CPU) for n in (kind, 0, _POOLED_ALLOCATOR))
    )
    return machine


def load_weights(path: Path) -> dict[str, Any]:
    stored = ffi().get_global_func("runtime.LoadParamsFromFile")(str(path))
    return {str(name): tensor for name, tensor in stored.items()}


def as_tensor(aligned: Array) -> Any:
    """It shares the array's memory."""
    if aligned.size:
        return ffi().from_dlpack(aligned)
    # Kernels refuse the strides that NumPy gives an empty array. A view has TVM's own.
    memory = ffi().from_dlpack(aligned_empty([1], aligned.dtype.name))
    return ffi().get_global_func("vm.builtin.reshape")(memory, ffi().Shape(aligned.shape))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "std::bad_alloc" in str(error)
