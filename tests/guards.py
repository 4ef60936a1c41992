"""Runs a kernel with forbidden pages around each tensor and each piece of scratch memory."""

import ctypes
import faulthandler
import mmap
import threading
from collections import defaultdict
from dataclasses import replace
from itertools import count

import numpy as np

from tunery_common import tvm_runtime
from tunery_compiler.codegen.native import compile_objects, library
from tunery_compiler.measuring.forked import Forked
from tunery_compiler.measuring.trial_data import KERNEL, trial_function

_GUARD = 2**24
_LIBC = ctypes.CDLL(None)
_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_ALLOCATE = ctypes.CFUNCTYPE(_POINTER, _INT, _INT, ctypes.c_uint64, _INT, _INT)
_FREE = ctypes.CFUNCTYPE(_INT, _INT, _INT, _POINTER)


def _guarded(size, at_end):
    """Bytes that read as NaN. They touch the guard after them, or else the one before."""
    room = size + -size % mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, _GUARD + room):
        assert _LIBC.mprotect(_POINTER(block.ctypes.data + start), ctypes.c_size_t(_GUARD), 0) == 0
    block[_GUARD : _GUARD + room] = 0xFF
    return block[_GUARD + (room - size) * at_end :][:size]


class _Guarded:
    def __init__(self, path):
        faulthandler.disable()
        self._kernel, self._scratch = tvm_runtime.ffi().load_module(str(path))[KERNEL], {}
        self._spares = defaultdict(list)
        self._hooks = {"Alloc": _ALLOCATE(self._allocate), "Free": _FREE(self._free)}
        for verb, hook in self._hooks.items():
            if hasattr(loaded := ctypes.CDLL(str(path)), name := f"__TVMBackend{verb}Workspace"):
                _POINTER.in_dll(loaded, name).value = ctypes.cast(hook, _POINTER).value

    def _allocate(self, _kind, _device, size, *_):
        spares = self._spares[threading.get_ident(), size, self._at_end]
        memory = spares.pop() if spares else _guarded(size, self._at_end)
        memory.fill(0xFF)
        self._scratch[memory.ctypes.data] = memory, spares
        return memory.ctypes.data

    def _free(self, _kind, _device, address):
        memory, spares = self._scratch.pop(address)
        spares.append(memory)
        return 0

    def run(self, arrays, sizes, at_end):
        def placed(array):
            copy = _guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy

        self._at_end, copies = at_end, arrays.map(placed)
        self._kernel(*copies.map(tvm_runtime.ffi().from_dlpack), *sizes)
        return copies.outputs[0]


def outputs_within_guards(candidate, calls, folder):
    """Builds once. Each of the `calls` has the arrays and the sizes, and is made twice.

    It gives the output of both. A stray read or write raises `CallFailed`.
    """
    target, path = candidate.template.target, folder / "kernel.so"
    function = trial_function(candidate)
    path.write_bytes(library(compile_objects([function], target, checked=False), target))
    process = Forked(lambda: _Guarded(path), min(target.threads, 2))
    try:
        for arrays, sizes in calls:
            packed = replace(
                arrays, constants=tuple(map(candidate.pack, arrays.constants, count()))
            )
            yield [process.call(600, _Guarded.run, packed, sizes, end) for end in (False, True)]
    finally:
        process.close()
