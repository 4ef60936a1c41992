"""TVM's runtime library, used without the `tvm` package and around its traps."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tunery.arrays import Array, aligned_empty
from tunery.documents import Gpu
from tunery.errors import TuneryError, last_line
from tunery.hardware.gpus import DEVICE_TYPES, cuda_package_files

Result = TypeVar("Result")

REFUSAL = "TuneryRefusal"  # The kind of error with which an artifact's own checks fail.

_CPU, _POOLED_ALLOCATOR = 1, 2
_SHARE_GIVEN_CORES = -3  # TVM's affinity mode kSpecifyThreadShareAllCore.
_CUDA_RUNTIME = "libcudart.so.13"
_SPIN_SETTING, _SPINS = "TVM_THREAD_POOL_SPIN_COUNT", 3000


class Refusal(Exception):
    """An artifact has found its inputs' sizes or values unusable."""


@functools.cache
def ffi() -> Any:
    """`tvm_ffi`, with the runtime loaded. Importing `tvm` itself takes seconds."""
    import tvm_ffi

    ctypes.CDLL(_tvm_library("libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    tvm_ffi.register_error(REFUSAL, Refusal)
    return tvm_ffi


@functools.cache
def load_cuda_runtime() -> str | None:
    """Returns why it cannot be loaded, if so. It does not start CUDA."""
    ffi()
    try:
        try:
            ctypes.CDLL(_CUDA_RUNTIME)
        except OSError:
            ctypes.CDLL(str(next(cuda_package_files(f"lib/{_CUDA_RUNTIME}"), _CUDA_RUNTIME)))
        ctypes.CDLL(_tvm_library("libtvm_runtime_cuda.so"))
    except OSError as error:
        return last_line(error)
    return None


def _tvm_library(name: str) -> str:
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise TuneryError("runtime_missing", "Running a model needs the apache-tvm package.")
    return str(Path(package.origin).parent / "lib" / name)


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


def as_tensor(aligned: Array) -> Any:
    """It shares the array's memory."""
    if aligned.size:
        return ffi().from_dlpack(aligned)
    # Kernels refuse the strides that NumPy gives an empty array. A view has TVM's own.
    memory = ffi().from_dlpack(aligned_empty([1], aligned.dtype.name))
    return ffi().get_global_func("vm.builtin.reshape")(memory, ffi().Shape(aligned.shape))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "std::bad_alloc" in str(error)


class Memory:
    """Where a model's tensors lie: on its GPU, or else where they are."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._kind = DEVICE_TYPES[gpu.api] if gpu else None
        self._to_device = ffi().get_global_func("vm.builtin.to_device")

    def place(self, tensor: Any) -> Any:
        return self._to_device(tensor, self._kind, 0) if self._kind else tensor

    def refresh(self, placed: Any, tensor: Any) -> None:
        if self._kind:
            ffi().get_global_func("runtime.TVMTensorCopyFromTo")(tensor, placed)

    def fetch(self, placed: Any) -> Any:
        """A copy from a GPU waits for the kernels before it."""
        return self._to_device(placed, _CPU, 0) if self._kind else placed

    def wait(self) -> None:
        if self._kind:
            ffi().get_global_func("runtime.Device_StreamSync")(ffi().device(self._kind, 0), 0)


def start_thread_pool(threads: int) -> None:
    """Give the calling thread a pool of `threads`, free to run on all of its allowed cores."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    configure = ffi().get_global_func("runtime.config_threadpool")
    # The first call fixes the pool's size at the length of its list. The second widens affinity.
    with _brief_spinning():
        configure(_SHARE_GIVEN_CORES, threads, cores[:threads])
        configure(_SHARE_GIVEN_CORES, threads, cores)
        c = ctypes.CDLL(None)
        c.TVMBackendParallelLaunch(c.sched_yield, None, 0)  # Returns once every worker has run.


@contextlib.contextmanager
def _brief_spinning() -> Iterator[None]:
    """An idle worker should wait out the gap between two kernels, but not that between two calls.

    TVM's own count keeps a core busy long enough to halve the speed of the next model to run. Its
    first worker reads another from the C environment, which is then put back as it was.
    """
    if _SPIN_SETTING in os.environ:
        yield
        return
    os.putenv(_SPIN_SETTING, str(_SPINS))
    try:
        yield
    finally:
        os.unsetenv(_SPIN_SETTING)


class PoolOwner:
    """Runs calls on a thread of its own, which has a TVM pool of the wanted size.

    TVM keeps one pool per calling thread, cannot resize it, and changes that thread's affinity.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._executor = ThreadPoolExecutor(1, "tunery", start_thread_pool, (self._threads,))

    def call(self, function: Callable[[], Result]) -> Result:
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._start()
        return self._executor.submit(function).result()
