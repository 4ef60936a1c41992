#!/usr/bin/env python3
"""Runs this bundle's model. It needs only NumPy: see requirements.txt.

    python run.py --inputs x.npz --outputs y.npz

In a program:

    outputs = Model().run({"image": image})
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import sys
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

Arrays = dict[str, Any]

_BUNDLE = Path(__file__).resolve().parent
_ARTIFACT = ("model.so", "model.params", "graph.json", "records.jsonl", "manifest.json")

if TYPE_CHECKING:
    from tunery.native import binding
else:  # By its path, since a process may have several bundles.
    _spec = importlib.util.spec_from_file_location("binding", _BUNDLE / "runtime/binding.py")
    _spec.loader.exec_module(binding := importlib.util.module_from_spec(_spec))


class InputError(ValueError):
    """The bundle, this machine or the inputs do not fit."""


class Model(binding.NativeModel):
    """Threads may call it at once, and so may a child that is forked after the load.

    With a `seed`, the model's random operators give the same sequence of calls every time.
    `threads` is the most that one call uses.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = _BUNDLE,
        *,
        seed: int | None = None,
        threads: int | None = None,
    ) -> None:
        # The runtime checks the rest of the machine, but on another kind it would not load.
        triple = json.loads((_BUNDLE / "manifest.json").read_bytes())["target"]["triple"]
        if triple != (own := f"{platform.machine()}-{platform.system().lower()}-gnu"):
            raise InputError(f"The model is for {triple}, but this machine is {own}.")
        super().__init__(_BUNDLE / "runtime/lib/libtunery.so", Path(folder), threads, seed)

    def _error(self, code: str, message: str) -> Exception:
        return RuntimeError(message) if code == "run_failed" else InputError(message)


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
