"""A model in libtunery.so, called with NumPy's arrays.

Bundles carry this file too. So it needs only NumPy and Python 3.9, and nothing else of Tunery's.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import json
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
_Model = TypeVar("_Model", bound="NativeModel")

_MANIFEST, _GRAPH = "manifest.json", "graph.json"
_CHECKED = ("model.so", "model.params", _GRAPH)
LOADED_FILES = (_MANIFEST, *_CHECKED)

_MOST_SEED, _MOST_THREADS = 2**64 - 1, 2**31 - 1
_CHUNK = 2**20
_NUMBERS = "float32 int64 int32 int16 int8 uint64 uint32 uint16 uint8 float64 float16 bool"
_CODES = {
    1: "invalid_artifact",
    2: "incompatible_artifact",
    3: "invalid_inputs",
    4: "out_of_memory",
}


class _Failure(Exception):
    """It has a `tunery_status` and the message."""


@functools.cache
def _open(path: Path) -> Any:
    c, model = ctypes.CDLL(str(path)), ctypes.c_void_p
    c.tunery_load.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(model)]
    c.tunery_describe.argtypes, c.tunery_describe.restype = [model], ctypes.POINTER(ctypes.c_int)
    c.tunery_seed.argtypes = [model, ctypes.POINTER(ctypes.c_uint64)]
    c.tunery_last_error.restype = ctypes.c_char_p
    with_the_gil = ctypes.PYFUNCTYPE(ctypes.py_object, model, ctypes.py_object)
    c.bind = with_the_gil(("tunery_python_function", c))  # type: ignore[attr-defined]
    return c


class NativeModel:
    """Threads may call it at once, and so may a child that is forked after the load."""

    def __init__(self, library: Path, folder: Path, threads: int | None, seed: int | None) -> None:
        wanted = self._whole(threads, "A thread count", 1, _MOST_THREADS) or 0
        self._whole(seed, "A seed", 0, _MOST_SEED)
        before = self._stamps(folder)
        manifest = self._read_json(folder / _MANIFEST)
        for name in _CHECKED:
            if _sha256(folder / name) != manifest.get("files", {}).get(name, {}).get("sha256"):
                raise self._damaged(folder / name, f"does not match its digest in {_MANIFEST}")
        variant = self._read_json(folder / _GRAPH)["variants"][0]
        self.labels = manifest.get("labels", {})
        inputs, outputs = variant["inputs"], variant["outputs"]
        self._input_names = tuple(spec["name"] for spec in inputs)
        self._optional = [spec["name"] for spec in inputs if spec.get("optional")]
        self._output_names = [spec["name"] for spec in outputs]
        self._strings = {  # The model gives their indices.
            number: np.array(self.labels[spec["name"]])
            for number, spec in enumerate(outputs)
            if spec["name"] in self.labels and spec["dtype"] == "int64"
        }

        self._c, self._handle = _open(library), ctypes.c_void_p()
        if status := self._c.tunery_load(os.fsencode(folder), wanted, self._handle):
            raise self._explained(status, self._c.tunery_last_error())
        self._call: Callable[..., Any] = self._c.bind(self._handle, self._settings())
        if self._stamps(folder) != before:
            raise self._error("invalid_artifact", f"{folder} changed during the load. Try again.")
        self.threads: int = self._c.tunery_describe(self._handle)[0]
        self.reseed(seed)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Compute the outputs, by the model's own names and in its order."""
        return dict(zip(self._output_names, self.run_to_list(inputs)))  # noqa: B905  Python 3.9.

    def run_to_list(
        self, inputs: Mapping[str, ArrayLike], dtypes: Mapping[str, str] | None = None
    ) -> list[Array]:
        """Values that are not arrays get the `dtypes`, if those are given."""
        try:
            outputs = self._call(inputs) or self._call(self._arrays(inputs, dtypes or {}), True)
        except _Failure as failure:
            raise self._explained(*failure.args) from None
        if self._strings:
            for number, strings in self._strings.items():
                outputs[number] = np.asarray(strings[outputs[number]])
        return outputs

    def profile(self, inputs: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Run once. Returns the seconds in each kernel of `graph.json`, the slowest first."""
        totals: dict[str, float] = defaultdict(float)

        def add(kernel: str, seconds: float) -> None:
            totals[kernel] += seconds

        try:
            self._call(self._arrays(inputs, {}), True, add)
        except _Failure as failure:
            raise self._explained(*failure.args) from None
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def reseed(self, seed: int | None) -> None:
        """Start the sequence of calls again, as if it had just been loaded with `seed`."""
        checked = self._whole(seed, "A seed", 0, _MOST_SEED)
        call = self._call  # It keeps the model loaded meanwhile.
        if call is _closed:
            raise self._error("model_closed", _IS_CLOSED)
        self._c.tunery_seed(self._handle, None if checked is None else ctypes.c_uint64(checked))

    def close(self) -> None:
        """Free the model, once the calls that are under way have ended. Its results stay valid."""
        self._call = _closed

    def __enter__(self: _Model) -> _Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _error(self, code: str, message: str) -> Exception:
        raise NotImplementedError

    def _explained(self, status: int, message: bytes) -> Exception:
        code = "model_closed" if status < 0 else _CODES.get(status, "run_failed")
        return self._error(code, message.decode(errors="replace"))

    def _settings(self) -> tuple[object, ...]:
        types = {name: np.dtype(name) for name in _NUMBERS.split()}
        functions = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
        return self._input_names, types, dict, _Failure, functions, object.__basicsize__

    def _arrays(
        self, inputs: Mapping[str, ArrayLike], dtypes: Mapping[str, str]
    ) -> dict[str, Array]:
        names, optional = self._input_names, self._optional
        if not isinstance(inputs, Mapping):
            message = f"The inputs must be a dictionary by their names ({_quoted(names)})."
            raise self._error("invalid_inputs", message)
        if {*inputs, *optional} != set(names):
            choice = f", of which {_quoted(optional)} may be left out" * bool(optional)
            message = f"The model's inputs are {_quoted(names)}{choice}, but it got "
            raise self._error("invalid_inputs", f"{message}{_quoted(inputs)}.")
        return {name: self._array(name, value, dtypes.get(name)) for name, value in inputs.items()}

    def _array(self, name: str, value: ArrayLike, dtype: str | None) -> Array:
        try:
            array = np.asarray(value)
            if dtype and not hasattr(value, "dtype") and _keeps_values(array, dtype):
                array = np.asarray(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise self._error("invalid_inputs", f"Input {name!r} is no array: {error}") from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def _whole(self, number: int | None, what: str, least: int, most: int) -> int | None:
        if number is None:
            return None
        if hasattr(number, "__index__") and least <= operator.index(number) <= most:
            return operator.index(number)
        message = f"{what} is a whole number from {least} to {most}, not {number!r}."
        raise self._error("invalid_request", message)

    def _stamps(self, folder: Path) -> list[tuple[int, int]]:
        """They change if a download replaces a file between its check and its load."""
        stamps = []
        for path in (folder / name for name in LOADED_FILES):
            try:
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
            except OSError as error:
                raise self._damaged(path, f"cannot be read ({error.strerror})") from error
            stamps.append((status.st_ino, status.st_mtime_ns))
        return stamps

    def _read_json(self, path: Path) -> Any:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(path, f"is damaged ({error})") from error

    def _damaged(self, path: Path, problem: str) -> Exception:
        return self._error("invalid_artifact", damage_in(path, problem))


def damage_in(path: Path, problem: str) -> str:
    return f"{path} {problem}. Download or compile the model again, into a new folder."


_IS_CLOSED = "The model has been closed. Load it again."


def _closed(*_: object) -> NoReturn:
    raise _Failure(-1, _IS_CLOSED.encode())


def _keeps_values(array: Array, dtype: str) -> bool:
    """Up to a float's rounding. NumPy would cut off fractions, and read numbers from text."""
    if array.dtype.kind not in "biuf":
        return False
    return np.dtype(dtype).kind == "f" or np.array_equal(array, array.astype(dtype))


def _sha256(path: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    except OSError:
        return None
    return digest.hexdigest()


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
