"""Named arrays in .npz files, without pickle and with any tensor name."""

import contextlib
import math
import mmap
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tunery.documents import FixedTensor
from tunery.errors import InputError, last_line

Array = NDArray[Any]

NPZ_DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error),
    *(SyntaxError, TypeError, tokenize.TokenError),  # NumPy reads a header as Python.
)

_ALIGNMENT = 64  # TVM's kernels assume it of every argument.
_HUGE_PAGE = 2**21
_CHUNK = 2**20
# Version 3 differs from 2 only in the encoding of the names of records' fields.
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,
}


def read_npz(path: Path, label: str | None = None) -> dict[str, Array]:
    def read(file: IO[bytes]) -> Array:
        array = np.lib.format.read_array(file, allow_pickle=False)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    return _read_members(path, label, read)


def describe_npz(path: Path, label: str | None = None) -> list[FixedTensor]:
    """It refuses what `read_npz` would, and holds no array in memory."""

    def stand_in(file: IO[bytes]) -> Array:
        if (version := np.lib.format.read_magic(file)) not in _HEADER_READERS:
            raise ValueError(f"an array is in version {version} of the format")
        shape, _, dtype = _HEADER_READERS[version](file)
        if dtype.hasobject or dtype.shape:
            raise ValueError("an array holds objects, which only pickle can load")
        size = sum(map(len, iter(lambda: file.read(_CHUNK), b"")))  # That checks its CRC too.
        if size < math.prod(shape) * dtype.itemsize:
            raise ValueError("an array is cut off")
        return np.broadcast_to(np.empty((), dtype), shape) if all(shape) else np.empty(shape, dtype)

    return describe_arrays(_read_members(path, label, stand_in))


def _read_members(
    path: Path, label: str | None, read: Callable[[IO[bytes]], Array]
) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy")] = read(file)
    except NPZ_DAMAGE as error:
        raise InputError(
            "invalid_arrays",
            f"{label or path} is not an .npz file of plain arrays ({last_line(error)}). "
            "Write it with numpy.savez(path, name=array, ...).",
        ) from error
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes names as keywords, so it cannot save a tensor named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def aligned_empty(shape: tuple[int, ...] | list[int], dtype: str = "float32") -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype.name)
    copy[...] = array
    return copy


def on_huge_pages(types: Sequence[tuple[tuple[int, ...], str]]) -> list[Array]:
    """Aligned arrays, one after another, on huge pages where the system grants them."""
    sizes = [np.dtype(dtype).itemsize * math.prod(shape) for shape, dtype in types]
    *starts, total = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
    block = mmap.mmap(-1, total + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if total >= _HUGE_PAGE // 2:  # Small arrays would waste most of one.
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(block, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :]
    return [
        memory[start : start + size].view(dtype).reshape(shape)
        for start, size, (shape, dtype) in zip(starts, sizes, types, strict=True)
    ]


def shapes_of(arrays: Mapping[str, Array]) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def describe_arrays(arrays: Mapping[str, Array]) -> list[FixedTensor]:
    return [
        FixedTensor(name=name, dtype=array.dtype.name, shape=list(array.shape))
        for name, array in arrays.items()
    ]
