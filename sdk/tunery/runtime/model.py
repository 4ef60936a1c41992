"""Loads an artifact and runs it."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from tunery.arrays import Array, aligned_empty, describe_arrays
from tunery.digests import FileDigest
from tunery.documents import FixedTensor
from tunery.documents.manifest import GRAPH, LIBRARY, MANIFEST, PARAMS, Graph, Manifest, Variant
from tunery.errors import Document, InputError, TuneryError, invalid_fields, last_line, quoted
from tunery.hardware.cpu import allowed_cores
from tunery.runtime import native
from tunery.runtime.compatibility import check_host
from tunery.runtime.profiling import KernelClock
from tunery.runtime.weights import load_weights


def load(directory: str | os.PathLike[str]) -> "CompiledModel":
    """Open the artifact in `directory`, after checking its digests, versions and hardware."""
    folder = Path(directory)
    manifest = _read_document(folder / MANIFEST, Manifest)
    check_host(manifest)
    for name in (LIBRARY, PARAMS, GRAPH):
        if not (folder / name).is_file():
            raise _damaged(folder / name, "is missing")
        if FileDigest.of(folder / name) != manifest.files.get(name):
            raise _damaged(folder / name, f"does not match its digest in {MANIFEST}")
    return CompiledModel(folder, manifest)


class _Entry:
    """The function for one set of shapes."""

    def __init__(self, variant: Variant, weights: Mapping[str, Any], memory: native.Memory) -> None:
        self.variant, self._memory = variant, memory
        self._buffers = {
            spec.name: aligned_empty(spec.shape, spec.dtype) for spec in variant.inputs
        }
        self._inputs = [native.ffi().from_dlpack(buffer) for buffer in self._buffers.values()]
        self._arguments = [*map(memory.place, self._inputs)]
        self._arguments += [weights[name] for name in variant.parameters]

    def mismatch(self, arrays: Mapping[str, Array]) -> str | None:
        """The name of an input that it cannot take."""
        pairs = ((name, arrays[name], own) for name, own in self._buffers.items())
        return next(
            (n for n, a, own in pairs if (a.shape, a.dtype) != (own.shape, own.dtype)), None
        )

    def compute(self, function: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
        for name, array in arrays.items():
            np.copyto(self._buffers[name], array)
        try:
            for placed, tensor in zip(self._arguments, self._inputs, strict=False):
                self._memory.refresh(placed, tensor)
            results = [self._memory.fetch(result) for result in function(*self._arguments)]
        except native.Refusal as error:
            raise InputError("invalid_inputs", str(error)) from None
        except Exception as error:
            raise TuneryError("run_failed", f"The model failed: {last_line(error)}") from error
        # Copies, because the VM reuses its memory in the next call.
        return {
            spec.name: np.from_dlpack(result).copy()
            for spec, result in zip(self.variant.outputs, results, strict=True)
        }


class CompiledModel:
    """A loaded artifact. Get one from `load`. Calls from several threads take turns."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        variants = _read_document(folder / GRAPH, Graph).variants
        self.inputs, self.outputs = variants[0].inputs, variants[0].outputs
        self.shape_sets = [variant.inputs for variant in variants]
        self.threads = min(manifest.target.threads, allowed_cores())

        self._library = native.open_library((folder / LIBRARY).read_bytes())
        self._gpu, self._memory = manifest.target.gpu, native.Memory(manifest.target.gpu)
        self._machine = native.start_machine(self._library, self._gpu)
        weights = {name: self._memory.place(w) for name, w in load_weights(folder / PARAMS).items()}
        self._functions = {
            _Entry(variant, weights, self._memory): self._machine[variant.function]
            for variant in variants
        }
        self._turn = threading.Lock()
        # A library built for one thread has no parallel loop, so it never starts a pool.
        self._pool = native.PoolOwner(self.threads) if manifest.target.threads > 1 else None

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Compute the outputs, by the model's own names and in its order."""
        entry, arrays = self._checked(inputs)
        return self._call(entry, self._functions[entry], arrays)

    def profile(self, inputs: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Run once. Returns the seconds in each kernel of `graph.json`, the slowest first."""
        entry, arrays = self._checked(inputs)
        # A machine of its own, because an instrument cannot be taken off again.
        machine = native.start_machine(self._library, self._gpu)
        clock = KernelClock(self._memory.wait)
        machine["set_instrument"](native.ffi().convert(clock))
        self._call(entry, machine[entry.variant.function], arrays)
        return dict(sorted(clock.seconds.items(), key=lambda item: -item[1]))

    def _call(self, entry: _Entry, function: Any, arrays: dict[str, Array]) -> dict[str, Array]:
        with self._turn:
            if self._pool is None:
                return entry.compute(function, arrays)
            return self._pool.call(lambda: entry.compute(function, arrays))

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> tuple[_Entry, dict[str, Array]]:
        names = [spec.name for spec in self.inputs]
        if inputs.keys() != set(names):
            message = f"The model's inputs are {quoted(names)}, but it got {quoted(inputs)}."
            raise InputError("invalid_inputs", message)
        arrays = {name: _as_array(name, inputs[name]) for name in names}
        for entry in self._functions:
            if (name := entry.mismatch(arrays)) is None:
                return entry, arrays
        given = describe_arrays(arrays)
        if self.shape_sets[1:]:
            choices = "; or ".join(map(_listed, self.shape_sets))
            message = f"The model takes {choices}. It got {_listed(given)}."
        else:
            place = names.index(str(name))
            wanted, found = (_kind(specs[place]) for specs in (self.inputs, given))
            message = f"Input {name!r} must be {wanted}, but it is {found}."
        raise InputError("invalid_inputs", message)


def _as_array(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        message = f"Input {name!r} is no array: {last_line(error)}"
        raise InputError("invalid_inputs", message) from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _kind(spec: FixedTensor) -> str:
    return f"{spec.dtype}{spec.shape}"


def _listed(specs: list[FixedTensor]) -> str:
    return ", ".join(f"{spec.name!r} as {_kind(spec)}" for spec in specs)


def _damaged(path: Path, problem: str) -> InputError:
    message = f"{path} {problem}. Download or compile the model again, into a new folder."
    return InputError("invalid_artifact", message)


def _read_document(path: Path, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from error
    except ValidationError as error:
        problem = f"is damaged, or from a later Tunery ({invalid_fields(error)})"
        raise _damaged(path, problem) from error
