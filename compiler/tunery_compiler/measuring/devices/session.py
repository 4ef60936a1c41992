"""One device's memory and code. All of it can hang, so it is used only within a `Connection`."""

import contextlib
import itertools
import math
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import rpc

from tunery.arrays import Array, aligned_copy, aligned_empty
from tunery.hardware.gpus import DEVICE_TYPES
from tunery.runtime.gpus import load_cuda_runtime
from tunery_common import tvm_runtime
from tunery_common.rpc.tracker import Ticket
from tunery_compiler.target import Target

_CPU = 1
_CHUNK = 2**20  # Bytes in one copy, so that a slow network does not look like a frozen device.
_COLD_CACHES = "cache_flush_cpu_non_first_arg"
_SHORTEST_GPU_TIMING_MS = 1  # One launch can be shorter than the timer's resolution.


class DeviceSession:
    def __init__(self, target: Target, ticket: Ticket | None, heard: Any) -> None:
        """With no ticket, it is this machine's GPU. `heard.value` is when it last answered."""
        self.target, self.is_local, self._heard = target, ticket is None, heard
        self._rpc: Any = rpc.connect(*ticket.address, key=ticket.code) if ticket else tvm
        if self.is_local:
            load_cuda_runtime()
        kind = DEVICE_TYPES[gpu.api] if (gpu := target.hardware.gpu) else _CPU
        self.cpu, self.device = self._rpc.device(_CPU), self._rpc.device(kind)
        self._numbers = itertools.count()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        result = function(*arguments)
        self._heard.value = time.monotonic()
        return result

    @contextlib.contextmanager
    def working_here(self) -> Iterator[None]:
        """The device has not been asked anything meanwhile, so its silence means nothing."""
        self._heard.value = math.inf
        try:
            yield
        finally:
            self._heard.value = time.monotonic()

    def function(self, name: str) -> Any:
        """None if the device has none of that name."""
        try:
            return self._rpc.get_function(name)
        except AttributeError:
            return None

    def load(self, library: bytes) -> Any:
        if self.is_local:
            return tvm_runtime.open_library(library)
        name = f"library{next(self._numbers)}.so"
        self.call(self._rpc.upload, bytearray(library), name)
        module = self.call(self._rpc.load_module, name)
        self.call(self._rpc.remove, name)
        return module

    def send(self, values: Any, device: Any = None) -> Any:
        """A copy of an array, or of a TVM tensor, on the device that computes."""
        ours = _tensor(aligned_copy(values)) if isinstance(values, np.ndarray) else values
        theirs = self.call(tvm.runtime.empty, ours.shape, ours.dtype, device or self.device)
        self._copy(ours, theirs, theirs.device)
        return theirs

    def fetch(self, tensor: Any) -> Array:
        values = aligned_empty(tuple(tensor.shape), str(tensor.dtype))
        self._copy(tensor, _tensor(values), tensor.device)
        return values

    def timer(self, module: Any, name: str, cold: bool = False) -> Callable[..., float]:
        """Times a call on the device's own clock. With `cold`, all but one argument is uncached."""
        is_gpu, once, never = self.target.is_gpu, 1, 0
        evaluator = tvm.get_global_func("runtime.RPCTimeEvaluator")(
            *(module, name, self.device.dlpack_device_type(), 0, once, once),
            _SHORTEST_GPU_TIMING_MS * is_gpu,
            *(100, never, once, never),  # TVM's defaults for a timer of zero, pauses and flushing.
            _COLD_CACHES if cold and not is_gpu else "",
        )
        return lambda *arguments: struct.unpack("d", self.call(evaluator, *arguments))[0]

    def _copy(self, source: Any, destination: Any, device: Any) -> None:
        size = math.prod(source.shape) * source.dtype.itemsize
        copy = tvm.get_global_func("runtime.TVMTensorCopyFromTo")
        if self.is_local or size <= _CHUNK:
            if size:
                self.call(copy, source, destination)
            return
        # A copy over the network ignores the offset of the device's tensor. One within it does not.
        relay = self.call(tvm.runtime.empty, [_CHUNK], "uint8", device)
        for start in range(0, size, _CHUNK):
            count = min(_CHUNK, size - start)
            self.call(copy, _bytes(source, start, count), _bytes(relay, 0, count))
            self.call(copy, _bytes(relay, 0, count), _bytes(destination, start, count))


def _bytes(tensor: Any, start: int, count: int) -> Any:
    view = tvm.get_global_func("runtime.TVMTensorCreateView")
    return view(tensor, tvm_ffi.Shape([count]), tvm.DataType("uint8"), start)


def _tensor(values: Array) -> Any:
    return tvm_ffi.from_dlpack(values)
