"""Reads the arrays of a .params file, in every version that MXNet has written."""

import math
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array
from tunery.errors import InputError, last_line
from tunery_formats.sniffing import PARAMS_START, describe_unreadable, start_of
from tunery_formats.uploads import Upload

DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
NO_PARAMS = PARAMS_START + bytes(24)  # A file that holds no array.

# V1 brought 64-bit sizes, V2 sparse arrays, and V3 arrays of rank 0.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)  # Also how many arrays of indices each has.
_HIGHEST_RANK = 32
_BASE_DENSE_SIZE, _MOST_ZEROS_PER_VALUE = 2**24, 1000  # Sparse arrays are compiled as dense ones.

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    shape: Shape
    load: Callable[[], Array]  # A sparse array takes memory only if it is used.


def read_params(file: Upload) -> dict[str, Parameter]:
    """By the names of their variables."""
    if not start_of(file.path).startswith(PARAMS_START):
        otherwise = "not an MXNet parameter file. Send the one that was saved with the symbol"
        description = describe_unreadable(file.path, otherwise)
        raise InputError("invalid_model", f"{file.name!r} is {description}.")
    with file.path.open("rb") as opened:
        reader = _Reader(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))
    try:
        return reader.named_arrays()
    except ValueError as error:
        raise InputError(
            "invalid_model",
            f"{file.name!r} is cut off or damaged: {last_line(error)}. Copy or export it again.",
        ) from error


class _Reader:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memoryview(memory)
        self._position = 0

    def named_arrays(self) -> dict[str, Parameter]:
        self._take(16)
        arrays = [self._array() for _ in range(self._number("Q"))]
        if self._number("Q") != len(arrays):
            raise ValueError("its arrays have no names")
        named: dict[str, Parameter] = {}
        for array in arrays:
            name = bytes(self._take(self._number("Q"))).decode()
            name = name[4:] if name.startswith(("arg:", "aux:")) else name
            if name in named:
                raise ValueError(f"it holds {name!r} twice")
            if array:
                named[name] = array
        return named

    def _array(self) -> Parameter | None:
        version = self._number("I")
        storage = self._number("i") if version in (_V2, _V3) else _DENSE
        if storage not in (_DENSE, _ROW_SPARSE, _CSR):
            raise ValueError(f"an array is stored in the unknown way {storage}")
        if storage != _DENSE:
            self._shape()  # That of the stored values. MXNet may write it before it knows it.
        # The oldest files have no version, and begin with the rank.
        shape = self._shape() if version in (_V1, _V2, _V3) else self._sizes(version, "I")
        if shape is None or (shape == () and version != _V3):
            return None
        self._take(8)  # The device that it was on.
        dtype = self._dtype()
        index_kinds = [(self._dtype(), self._shape() or (0,)) for _ in range(storage)]
        stored = (math.prod(index_kinds[-1][1]), *shape[storage:]) if index_kinds else shape
        values = self._data(dtype, stored)
        indices = [self._data(*kind) for kind in index_kinds]
        return Parameter(shape, _densifier(shape, values, *indices) if indices else lambda: values)

    def _shape(self) -> Shape | None:
        rank = self._number("i")
        return None if rank == -1 else self._sizes(rank, "q")

    def _sizes(self, rank: int, code: str) -> Shape:
        if not 0 <= rank <= _HIGHEST_RANK:
            raise ValueError(f"an array has {rank} dimensions")
        sizes = tuple(self._number(code) for _ in range(rank))
        if min(sizes, default=0) < 0:
            raise ValueError(f"an array has the shape {list(sizes)}")
        return sizes

    def _dtype(self) -> np.dtype[np.generic]:
        code = self._number("i")
        if code not in range(len(DTYPES)):
            raise ValueError(f"an array has the type number {code}, which Tunery does not know")
        return np.dtype(DTYPES[code])

    def _data(self, dtype: np.dtype[np.generic], shape: Shape) -> Array:
        return np.frombuffer(self._take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> memoryview:
        start, end = self._position, self._position + size
        if end > len(self._memory):
            raise ValueError(f"it has {len(self._memory)} bytes, and needs at least {end}")
        self._position = end
        return self._memory[start:end]


def _densifier(shape: Shape, values: Array, *indices: Array) -> Callable[[], Array]:
    if any(index.dtype.kind != "i" or index.ndim != 1 for index in indices):
        raise ValueError("a sparse array has no proper indices")
    if len(indices) == _CSR and values.size:
        starts, columns = indices
        counts = np.diff(starts)
        if (counts < 0).any() or (counts > len(columns)).any() or counts.sum() != len(columns):
            raise ValueError("a sparse array's rows do not add up")
        indices = (np.repeat(np.arange(len(counts)), counts), columns)
    if values.size and (
        len(indices) > len(shape)
        or any(i.min() < 0 or i.max() >= size for i, size in zip(indices, shape, strict=False))
    ):
        raise ValueError("a sparse array's indices do not fit its shape")

    def load() -> Array:
        if math.prod(shape) > _BASE_DENSE_SIZE + _MOST_ZEROS_PER_VALUE * values.size:
            raise ValueError(f"{values.size} values are too few to fill {list(shape)}")
        dense = np.zeros(shape, values.dtype)
        if values.size:
            dense[indices] = values
        return dense

    return load
