"""Loads an artifact and runs it."""

import os
import platform
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError

from tunery import native
from tunery.arrays import Array, aligned_empty
from tunery.digests import FileDigest
from tunery.errors import InputError, TuneryError, invalid_fields, last_line, quoted
from tunery.hardware import allowed_cores, cpu_features
from tunery.manifest import GRAPH, LIBRARY, MANIFEST, PARAMS, Graph, Manifest
from tunery.profiling import KernelClock
from tunery.versions import tvm_version
from tunery.weights import load_weights

Document = TypeVar("Document", bound=BaseModel)


def load(directory: str | os.PathLike[str]) -> "CompiledModel":
    """Open the artifact in `directory`, after checking its digests, versions and CPU needs."""
    folder = Path(directory)
    manifest = _read_document(folder / MANIFEST, Manifest)
    _check_host(manifest)
    for name in (LIBRARY, PARAMS, GRAPH):
        if not (folder / name).is_file():
            raise _damaged(folder / name, "is missing")
        if FileDigest.of(folder / name) != manifest.files.get(name):
            raise _damaged(folder / name, f"does not match its digest in {MANIFEST}")
    return CompiledModel(folder, manifest)


class CompiledModel:
    """A loaded artifact. Get one from `load`. Calls from several threads take turns."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        variant = _read_document(folder / GRAPH, Graph).variants[0]
        self.inputs = variant.inputs
        self.outputs = variant.outputs
        self.threads = min(manifest.target.threads, allowed_cores())

        ffi = native.ffi()
        self._library = native.open_library((folder / LIBRARY).read_bytes())
        self._function_name = variant.function
        self._machine = native.start_machine(self._library)
        self._function = self._machine[variant.function]
        weights = load_weights(folder / PARAMS)
        self._buffers = {spec.name: aligned_empty(spec.shape, spec.dtype) for spec in self.inputs}
        self._arguments = [ffi.from_dlpack(buffer) for buffer in self._buffers.values()]
        self._arguments += [weights[name] for name in variant.parameters]
        self._turn = threading.Lock()
        # A library built for one thread has no parallel loop, so it never starts a pool.
        self._pool = native.PoolOwner(self.threads) if manifest.target.threads > 1 else None

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Compute the outputs, by the model's own names and in its order."""
        return self._call(self._function, inputs)

    def profile(self, inputs: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Run once. Returns the seconds in each kernel of `graph.json`, the slowest first."""
        # A machine of its own, because an instrument cannot be taken off again.
        machine, clock = native.start_machine(self._library), KernelClock()
        machine["set_instrument"](native.ffi().convert(clock))
        self._call(machine[self._function_name], inputs)
        return dict(sorted(clock.seconds.items(), key=lambda entry: -entry[1]))

    def _call(self, function: Any, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        arrays = self._checked(inputs)
        with self._turn:
            if self._pool is None:
                return self._compute(function, arrays)
            return self._pool.call(lambda: self._compute(function, arrays))

    def _compute(self, function: Any, arrays: dict[str, Array]) -> dict[str, Array]:
        for name, array in arrays.items():
            np.copyto(self._buffers[name], array)
        try:
            results = function(*self._arguments)
        except Exception as error:
            raise TuneryError("run_failed", f"The model failed: {last_line(error)}") from error
        # Copies, because the VM reuses its memory in the next call.
        return {
            spec.name: np.from_dlpack(result).copy()
            for spec, result in zip(self.outputs, results, strict=True)
        }

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if inputs.keys() != self._buffers.keys():
            raise InputError(
                "invalid_inputs",
                f"The model's inputs are {quoted(self._buffers)}, but it got {quoted(inputs)}.",
            )
        arrays = {name: np.asarray(inputs[name]) for name in self._buffers}
        for name, array in arrays.items():
            wanted = self._buffers[name]
            if array.shape != wanted.shape or array.dtype != wanted.dtype:
                raise InputError(
                    "invalid_inputs",
                    f"Input {name!r} must be {wanted.dtype}{list(wanted.shape)}, "
                    f"but it is {array.dtype}{list(array.shape)}.",
                )
        return arrays


def _damaged(path: Path, problem: str) -> InputError:
    return InputError("invalid_artifact", f"{path} {problem}. Download or compile the model again.")


def _read_document(path: Path, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from error
    except ValidationError as error:
        problem = f"is damaged, or from a later Tunery ({invalid_fields(error)})"
        raise _damaged(path, problem) from error


def _check_host(manifest: Manifest) -> None:
    target, built_with = manifest.target, manifest.versions.get("tvm")
    if built_with != tvm_version():
        problem = f"was built with TVM {built_with}, but {tvm_version()} is installed"
    elif not target.triple.startswith(f"{platform.machine()}-"):
        problem = f"was built for {target.triple}, but this machine is {platform.machine()}"
    elif missing := sorted(set(target.features) - cpu_features()):
        problem = f"needs CPU features that this machine lacks: {', '.join(missing)}"
    else:
        return
    raise InputError("incompatible_artifact", f"The artifact {problem}. Compile it for this host.")
