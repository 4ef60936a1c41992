"""What a library carries beside machine code: the VM program, and a GPU's kernels.

TVM keeps these in one symbol, as a tree of modules. It is written here, so that kernels can be
built one by one, and so that CUDA's come compiled: with no driver, TVM stores their source.
"""

import io
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm

_MACHINE_CODE = b"_lib"


class Embedded(NamedTuple):
    kind: bytes
    content: bytes

    @classmethod
    def of(cls, module: Any) -> "Embedded":
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
        stream = io.BytesIO(packed.numpy().tobytes())
        _count(stream)  # Of all its bytes.
        for _ in range(2):  # The tree's two lists.
            stream.read(8 * _count(stream))
        return cls(stream.read(_count(stream)), stream.read(_count(stream)))

    def compiled(self, source: str, binary: bytes) -> "Embedded":
        """A CUDA module is its format, a table of its kernels, and its code."""
        before, after = _sized(b"cuda"), _sized(source.encode())
        assert self.content.startswith(before) and self.content.endswith(after)
        kernels = self.content[len(before) : -len(after)]
        return Embedded(self.kind, _sized(b"fatbin") + kernels + _sized(binary))


def embedding(program: Embedded | None, kernels: Sequence[Embedded]) -> bytes:
    """The program imports the library's machine code, which imports the GPU's kernels."""
    parts = [_entry(program)] if program else []
    imports = [[1]] if program else []
    imports += [list(range(len(parts) + 1, len(parts) + 1 + len(kernels))), *([] for _ in kernels)]
    parts += [_sized(_MACHINE_CODE), *map(_entry, kernels)]
    starts = list(itertools.accumulate(map(len, imports), initial=0))
    return _sized(b"".join([_numbers(starts), _numbers(list(itertools.chain(*imports))), *parts]))


def _entry(module: Embedded) -> bytes:
    return _sized(module.kind) + _sized(module.content)


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _numbers(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{1 + len(values)}Q", len(values), *values)


def _count(stream: io.BytesIO) -> int:
    return struct.unpack("<Q", stream.read(8))[0]
