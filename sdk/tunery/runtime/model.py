"""Loads an artifact and runs it."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from tunery.arrays import Array
from tunery.digests import FileDigest
from tunery.documents.manifest import (
    GRAPH,
    LIBRARY,
    MANIFEST,
    PARAMS,
    RANDOM_STATE,
    Graph,
    Manifest,
    Variant,
)
from tunery.documents.tensors import STRING
from tunery.errors import Document, InputError, TuneryError, invalid_fields, last_line, quoted
from tunery.hardware.cpu import allowed_cores
from tunery.runtime import native
from tunery.runtime.buffers import FixedBuffer, GrowingBuffer
from tunery.runtime.compatibility import check_host
from tunery.runtime.profiling import KernelClock
from tunery.runtime.randomness import RandomStates
from tunery.runtime.shape_sets import ShapeSets, listed
from tunery.runtime.weights import load_weights


def load(directory: str | os.PathLike[str], *, seed: int | None = None) -> "CompiledModel":
    """Open the artifact in `directory`, after checking its digests, versions and hardware.

    With a `seed`, its random operators give the same sequence of calls after every load.
    """
    folder = Path(directory)
    manifest = read_document(folder / MANIFEST, Manifest)
    check_host(manifest)
    for name in (LIBRARY, PARAMS, GRAPH):
        if not (folder / name).is_file():
            raise _damaged(folder / name, "is missing")
        if FileDigest.of(folder / name) != manifest.files.get(name):
            raise _damaged(folder / name, f"does not match its digest in {MANIFEST}")
    return CompiledModel(folder, manifest, seed)


class _Entry:
    """The function for one set of shapes."""

    def __init__(self, variant: Variant, weights: Mapping[str, Any], memory: native.Memory) -> None:
        self.variant, self._memory = variant, memory
        self._buffers = {
            spec.name: GrowingBuffer(spec) if spec.is_open else FixedBuffer(spec, memory)
            for spec in variant.inputs
        }
        self._weights = [weights[name] for name in variant.parameters]
        self._caches = set(variant.caches)
        self._state_at = variant.parameters.index(RANDOM_STATE) if variant.is_random else None

    def compute(
        self, function: Any, arrays: Mapping[str, Array], states: RandomStates | None
    ) -> dict[str, Array]:
        """Without `states`, the random state is the stored one."""
        try:
            weights = self._weights
            if states and self._state_at is not None:
                weights = weights.copy()
                weights[self._state_at] = self._memory.place(native.as_tensor(states.next()))
            inputs = [buffer.holding(arrays[name]) for name, buffer in self._buffers.items()]
            results = map(self._memory.fetch, function(*inputs, *weights))
            # Another result may be an input or a weight, or hold more memory than it needs.
            return {
                spec.name: np.from_dlpack(result)
                if spec.name in self._caches
                else np.from_dlpack(result).copy()
                for spec, result in zip(self.variant.outputs, results, strict=True)
            }
        except Exception as error:
            raise self._explained(error, arrays) from error

    def _explained(self, error: Exception, arrays: Mapping[str, Array]) -> TuneryError:
        if isinstance(error, native.Refusal):
            given = f" The model got {listed(arrays)}." if self.variant.is_open else ""
            return InputError("invalid_inputs", f"{error}{given}")
        if not native.is_out_of_memory(error):
            return TuneryError("run_failed", f"The model failed: {last_line(error)}")
        message = f"There is not enough memory to run the model on {listed(arrays)}."
        if self.variant.is_open:
            return InputError("out_of_memory", message)
        return TuneryError("run_failed", message)


class CompiledModel:
    """A loaded artifact. Get one from `load`. Calls from several threads take turns."""

    def __init__(self, folder: Path, manifest: Manifest, seed: int | None = None) -> None:
        variants = read_document(folder / GRAPH, Graph).variants
        self.labels, self._states = manifest.labels, RandomStates(seed)
        self._strings = {
            spec.name: np.array(manifest.labels[spec.name])
            for spec in variants[0].outputs
            if spec.name in manifest.labels and spec.dtype == "int64"
        }
        self.inputs = variants[0].inputs
        self.outputs = [
            spec.model_copy(update={"dtype": STRING}) if spec.name in self._strings else spec
            for spec in variants[0].outputs
        ]
        self.shape_sets = [variant.inputs for variant in variants]
        self.threads = min(manifest.target.threads, allowed_cores())

        self._library = native.open_library((folder / LIBRARY).read_bytes())
        self._gpu, self._memory = manifest.target.gpu, native.Memory(manifest.target.gpu)
        self._machine = native.start_machine(self._library, self._gpu)
        stored = load_weights(folder / PARAMS)
        self._defaults = _defaults(variants[0], stored)
        weights = {name: self._memory.place(tensor) for name, tensor in stored.items()}
        self._entries = [_Entry(variant, weights, self._memory) for variant in variants]
        self._functions = {entry: self._machine[entry.variant.function] for entry in self._entries}
        self._choices = ShapeSets(self.shape_sets)
        self._turn = threading.Lock()
        # A library built for one thread has no parallel loop, so it never starts a pool.
        self._pool = native.PoolOwner(self.threads) if manifest.target.threads > 1 else None

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Compute the outputs, by the model's own names and in its order."""
        entry, arrays = self._checked(inputs)
        outputs = self._call(entry, self._functions[entry], arrays, self._states)
        for name, strings in self._strings.items():
            outputs[name] = np.asarray(strings[outputs[name]])
        return outputs

    def reseed(self, seed: int | None) -> None:
        """Start the sequence of calls again, as if it had just been loaded with `seed`."""
        self._states = RandomStates(seed)

    def profile(self, inputs: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Run once. Returns the seconds in each kernel of `graph.json`, the slowest first."""
        entry, arrays = self._checked(inputs)
        # A machine of its own, because an instrument cannot be taken off again.
        machine = native.start_machine(self._library, self._gpu)
        clock = KernelClock(self._memory.wait)
        machine["set_instrument"](native.ffi().convert(clock))
        self._call(entry, machine[entry.variant.function], arrays)
        return dict(sorted(clock.seconds.items(), key=lambda item: -item[1]))

    def _call(
        self,
        entry: _Entry,
        function: Any,
        arrays: dict[str, Array],
        states: RandomStates | None = None,
    ) -> dict[str, Array]:
        with self._turn:
            if self._pool is None:
                return entry.compute(function, arrays, states)
            return self._pool.call(lambda: entry.compute(function, arrays, states))

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> tuple[_Entry, dict[str, Array]]:
        names = [spec.name for spec in self.inputs]
        given = {**self._defaults, **inputs} if self._defaults else inputs
        if given.keys() != set(names):
            optional = f", of which {quoted(self._defaults)} may be left out" * bool(self._defaults)
            message = f"The model's inputs are {quoted(names)}{optional}, but it got "
            raise InputError("invalid_inputs", f"{message}{quoted(inputs)}.")
        arrays = {name: _as_array(name, given[name]) for name in names}
        try:
            return self._entries[self._choices.position_for(arrays)], arrays
        except InputError as error:
            if not (left_out := [name for name in names if name not in inputs]):
                raise
            message = f"{error.message} The call took the default of {quoted(left_out)}."
            raise InputError(error.code, message) from error


def _defaults(variant: Variant, weights: Mapping[str, Any]) -> dict[str, Array]:
    dtypes = {spec.name: spec.dtype for spec in variant.inputs}
    return {
        name: np.from_dlpack(weights[default.parameter])
        if default.parameter
        else np.empty(default.shape, dtypes[name])
        for name, default in variant.defaults.items()
    }


def _as_array(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        message = f"Input {name!r} is no array: {last_line(error)}"
        raise InputError("invalid_inputs", message) from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _damaged(path: Path, problem: str) -> InputError:
    message = f"{path} {problem}. Download or compile the model again, into a new folder."
    return InputError("invalid_artifact", message)


def read_document(path: Path, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from error
    except ValidationError as error:
        problem = f"is damaged, or from a later Tunery ({invalid_fields(error)})"
        raise _damaged(path, problem) from error
