"""Reads `model.params`, TVM's parameter format, straight onto huge pages.

Kernels stream through their weights, which is faster from there than from TVM's own memory.
"""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from tunery.arrays import on_huge_pages
from tunery.runtime import native

# Those of packed weights, by DLPack's code, bits and lanes.
_STREAMED = {(2, 32, 1): "float32", (0, 8, 1): "int8", (1, 8, 1): "uint8", (1, 16, 1): "uint16"}
_FILE_HEADER, _TENSOR_HEADER = 16, 24  # Magic numbers, reserved space and a device.


def load_weights(path: Path) -> dict[str, Any]:
    tensors, starts, types = {}, {}, []
    with path.open("rb") as file:
        header = file.read(_FILE_HEADER)
        names = [file.read(_count(file)).decode() for _ in range(_count(file))]
        _count(file)  # Of the tensors, again.
        for name in names:
            start = file.tell()
            rank, *kind = _read(file, f"{_TENSOR_HEADER}xiBBH")
            *shape, size = _read(file, f"{rank + 1}q")
            if dtype := _STREAMED.get((kind[0], kind[1], kind[2])):
                starts[name] = file.tell()
                types.append((tuple(shape), dtype))
                file.seek(size, os.SEEK_CUR)
            else:
                end = file.tell() + size
                file.seek(start)
                tensors[name] = _read_by_tvm(header, file.read(end - start))
        for (name, start), place in zip(starts.items(), on_huge_pages(types), strict=True):
            file.seek(start)
            file.readinto(place.reshape(-1).data)
            tensors[name] = native.ffi().from_dlpack(place)
    return tensors


def _read(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _count(file: BinaryIO) -> int:
    return _read(file, "Q")[0]


def _read_by_tvm(header: bytes, tensor: bytes) -> Any:
    """It has types that NumPy lacks."""
    one_unnamed = struct.pack("<3Q", 1, 0, 1)
    return native.ffi().get_global_func("runtime.LoadParams")(header + one_unnamed + tensor)[""]
