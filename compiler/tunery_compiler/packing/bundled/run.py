#!/usr/bin/env python3
"""Runs this bundle's model. It needs only NumPy and apache-tvm-ffi: see requirements.txt.

    python run.py --inputs x.npz --outputs y.npz

In a program:

    outputs = Model().run({"image": image})
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import platform
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

Arrays = dict[str, Any]

_CPU, _GPUS = 1, {"cuda": 2, "opencl": 4, "metal": 8}  # DLPack's device types.
_POOLED_ALLOCATOR, _SHARE_GIVEN_CORES = 2, -3
_AT_HWCAPS = {"hwcap": 16, "hwcap2": 26}
_ALIGNMENT = 64  # The kernels assume it of every argument.
_ARTIFACT = ("model.so", "model.params", "graph.json", "records.jsonl", "manifest.json")


class InputError(ValueError):
    """The bundle, this machine or the inputs do not fit."""


class Model:
    """Calls from several threads take turns. After a fork, make a new one.

    With a `seed`, the model's random operators give the same sequence of calls every time.
    """

    def __init__(
        self, folder: str | os.PathLike[str] = Path(__file__).parent, *, seed: int | None = None
    ) -> None:
        if seed is not None and not (isinstance(seed, (int, np.integer)) and 0 <= seed < 2**64):
            raise InputError(f"A seed is a whole number from 0 to {2**64 - 1}, not {seed!r}.")
        self._seed, self._calls = seed, itertools.count()
        folder = Path(folder).resolve()
        manifest = json.loads((folder / "manifest.json").read_bytes())
        target, digests = manifest["target"], manifest["files"]
        _check_host(target)
        for name in ("model.so", "model.params", "graph.json"):
            if _sha256(folder / name) != digests[name]["sha256"]:
                raise InputError(f"{folder / name} does not match its digest. Unpack it again.")
        self.variants = json.loads((folder / "graph.json").read_bytes())["variants"]
        self.labels = manifest.get("labels", {})
        self._device = _GPUS[target["gpu"]["api"]] if target["gpu"] else _CPU

        for library in sorted((folder / "runtime/lib").glob("libtvm_runtime*.so")):
            _load_runtime(library)
        with tempfile.TemporaryDirectory() as links:
            # The loader answers a path that it has open with the old code, also after an update.
            link = Path(links, f"{digests['model.so']['sha256']}.so")
            link.write_bytes((folder / "model.so").read_bytes())
            self._machine = tvm_ffi.load_module(str(link))["vm_load_executable"]()
        # Its tensors lie on the first of its devices, and the last must be the CPU.
        devices = (self._device, 0, _POOLED_ALLOCATOR, _CPU, 0, _POOLED_ALLOCATOR)
        self._machine["vm_initialization"](*devices)
        stored = _runtime("runtime.LoadParamsFromFile")(str(folder / "model.params"))
        self._parameters = {str(name): self._on(self._device, t) for name, t in stored.items()}
        dtypes = {spec["name"]: spec["dtype"] for spec in self.variants[0]["inputs"]}
        self._defaults = {
            name: np.from_dlpack(stored[default["parameter"]])
            if default["parameter"]
            else np.empty(default["shape"], dtypes[name])
            for name, default in self.variants[0].get("defaults", {}).items()
        }
        self._thread = ThreadPoolExecutor(1, "model", _start_threads, (target["threads"],))

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs, by the model's own names and in its order."""
        arrays = {name: np.asarray(value) for name, value in {**self._defaults, **inputs}.items()}
        fitting = [variant for variant in self.variants if _fits(variant, arrays)]
        if not fitting:
            wanted = "; or ".join(map(_wanted, self.variants))
            raise InputError(f"The model takes {wanted}. It got {_given(arrays)}.")
        # A fixed set of shapes wins. If none has the sizes in its ranges, the model says why.
        variant = min(fitting, key=lambda each: _preference(each, arrays))
        try:
            return self._thread.submit(self._call, variant, arrays).result()
        except InputError as error:
            raise InputError(f"{error} The model got {_given(arrays)}.") from None
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or "std::bad_alloc" in str(error):
                raise InputError(f"There is not enough memory for {_given(arrays)}.") from None
            raise

    def _call(self, variant: dict[str, Any], arrays: Arrays) -> Arrays:
        tensors = [self._on(self._device, _aligned(arrays[i["name"]])) for i in variant["inputs"]]
        tensors += map(self._parameter, variant["parameters"])
        results = self._machine[variant["function"]](*tensors)
        # Copies, because the VM reuses its memory in the next call.
        outputs = {
            output["name"]: np.from_dlpack(self._on(_CPU, results[number])).copy()
            for number, output in enumerate(variant["outputs"])
        }
        for name, labels in self.labels.items():
            if outputs[name].dtype == np.int64:  # The model gives the indices of its strings.
                outputs[name] = np.asarray(np.take(labels, outputs[name].astype(np.intp)))
        return outputs

    def _parameter(self, name: str) -> Any:
        if name != "random_state":
            return self._parameters[name]
        seed = int.from_bytes(os.urandom(8), "little") if self._seed is None else int(self._seed)
        state = np.array([seed, next(self._calls)], np.uint64).view(np.int64)
        return self._on(self._device, _aligned(state))

    def _on(self, device: int, tensor: Any) -> Any:
        return (
            tensor if self._device == _CPU else _runtime("vm.builtin.to_device")(tensor, device, 0)
        )


def _axes(variant: dict[str, Any], arrays: Arrays) -> Iterator[tuple[Any, int]]:
    """Each size of the variant, which is a number or an open size, with the one that is given."""
    for spec in variant["inputs"]:
        yield from zip(spec["shape"], arrays[spec["name"]].shape)  # noqa: B905  For Python 3.9.


def _fits(variant: dict[str, Any], arrays: Arrays) -> bool:
    """In all but its open sizes."""
    wanted = {spec["name"]: (spec["dtype"], len(spec["shape"])) for spec in variant["inputs"]}
    given = {name: (array.dtype.name, array.ndim) for name, array in arrays.items()}
    return given == wanted and all(
        isinstance(size, dict) or size == own for size, own in _axes(variant, arrays)
    )


def _preference(variant: dict[str, Any], arrays: Arrays) -> tuple[bool, bool]:
    axes = [(size, own) for size, own in _axes(variant, arrays) if isinstance(size, dict)]
    is_outside = any(not size["min"] <= own <= (size["max"] or own) for size, own in axes)
    return is_outside, bool(axes)


def _wanted(variant: dict[str, Any]) -> str:
    def size(each: Any) -> str:
        return f"{each['min']}..{each['max'] or ''}" if isinstance(each, dict) else str(each)

    return ", ".join(
        f"{spec['name']!r} as {spec['dtype']}[{', '.join(map(size, spec['shape']))}]"
        + " (optional)" * spec.get("optional", False)
        for spec in variant["inputs"]
    )


def _given(arrays: Arrays) -> str:
    return ", ".join(f"{name!r} as {a.dtype.name}{list(a.shape)}" for name, a in arrays.items())


def _runtime(name: str) -> Any:
    return tvm_ffi.get_global_func(name)


def _load_runtime(library: Path) -> None:
    """Once for a process, whatever its bundles: a second copy would register everything again."""
    try:
        ctypes.CDLL(library.name, os.RTLD_NOLOAD)
    except OSError:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    tvm_ffi.register_error("TuneryRefusal", InputError)  # That of the model's own checks.


def _check_host(target: dict[str, Any]) -> None:
    """Code for another CPU would end the process."""
    own = f"{platform.machine()}-{platform.system().lower()}"
    if not target["triple"].startswith(own):
        raise InputError(f"The model is for {target['triple']}, but this machine is {own}.")
    if target["hwcap"]:
        read = ctypes.CDLL(None).getauxval
        fits = not any((target[n] or 0) & ~read(ctypes.c_ulong(at)) for n, at in _AT_HWCAPS.items())
    else:
        fits = set(target["features"]) <= set(Path("/proc/cpuinfo").read_text().split())
    if not fits:
        needed = " ".join(target["features"])
        raise InputError(f"This CPU lacks some of the features that the model needs: {needed}.")


def _start_threads(wanted: int) -> None:
    """TVM keeps a pool for each calling thread. By itself it would use half of the cores."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    threads = min(wanted, len(cores))
    # The first call fixes the pool's size at the length of its list. The second widens affinity.
    for allowed in (cores[:threads], cores) if wanted > 1 else ():
        _runtime("runtime.config_threadpool")(_SHARE_GIVEN_CORES, threads, allowed)


def _aligned(array: Any) -> Any:
    if not array.size:  # The kernels refuse NumPy's strides for it. A view has TVM's own.
        one = _aligned(np.zeros(1, array.dtype))
        return _runtime("vm.builtin.reshape")(one, tvm_ffi.Shape(array.shape))
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype.name).reshape(array.shape)
    copy[...] = array
    return tvm_ffi.from_dlpack(copy)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _read_npz(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except Exception as error:
        raise InputError(f"{path} is not an .npz file of plain arrays ({error}).") from error


def _write_npz(path: Path, arrays: Arrays) -> None:
    # numpy.savez takes names as keywords, so it cannot save a tensor named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)


def _why_keep(outputs: Path, inputs: Path) -> str | None:
    """Only an earlier result may be replaced."""
    if not outputs.is_file():
        return None
    if outputs.samefile(inputs):
        return "holds the inputs"
    for path in map(Path(__file__).with_name, _ARTIFACT):
        if path.exists() and outputs.samefile(path):
            return f"is the artifact's {path.name}"
    status = outputs.stat()
    # One that is only ever called .npz may be what an interrupted run has left.
    if not status.st_size or (outputs.resolve().suffix == ".npz" and status.st_nlink == 1):
        return None
    with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(outputs) as archive:
        if all(name.endswith(".npy") for name in archive.namelist()):
            return None
    return "is no .npz file"


def main() -> None:
    parser = argparse.ArgumentParser(description="Run this bundle's model once.")
    parser.add_argument(
        "--inputs", required=True, type=Path, help="an .npz with an array per input"
    )
    parser.add_argument("--outputs", required=True, type=Path, help="the .npz to write")
    parser.add_argument("--seed", type=int, help="makes random operators repeat")
    options = parser.parse_args()
    try:
        if reason := _why_keep(options.outputs, options.inputs):
            problem = f"{options.outputs} {reason}, and would be overwritten."
            raise InputError(f"{problem} Name another file.")
        _write_npz(options.outputs, Model(seed=options.seed).run(_read_npz(options.inputs)))
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
