"""Finds libtunery.so. A wheel has it ready-made, and a checkout builds it when its source changes.

The wheel's build runs this file by itself, so it imports nothing of Tunery's.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")
HEADER = SOURCES / "tunery.h"
NAME = "libtunery.so"
MACHINES = ("x86_64", "aarch64")

_BUILT = Path(__file__).with_name("lib")
_OLDEST_GLIBC = "2.28"
_OPTIONS = (
    *("-std=gnu23", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-s", f"-Wl,-soname,{NAME}"),
    # Two bundles in one process each call their own. Its threads and results outlive a `dlclose`.
    *("-Wl,-Bsymbolic", "-Wl,-z,nodelete"),
)


def library_for(machine: str = platform.machine()) -> Path:
    return built_folder() / machine / NAME


@functools.cache
def own_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_for()))


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def built_folder() -> Path:
    """It has a folder for each of the machines."""
    folder = _BUILT / source_digest()
    if not folder.exists():
        _BUILT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=_BUILT) as scratch:
            with ThreadPoolExecutor() as pool:
                list(pool.map(functools.partial(_compile, Path(scratch)), MACHINES))
            try:
                Path(scratch, "built").rename(folder)
            except OSError:
                if not folder.exists():  # Else another process was first.
                    raise
        for outdated in set(_BUILT.glob("[!.]*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
    return folder


def _compile(scratch: Path, machine: str) -> None:
    output = scratch / "built" / machine / NAME
    output.parent.mkdir(parents=True)
    command = [sys.executable, "-m", "ziglang", "cc", *_OPTIONS, "-o", str(output)]
    command += [f"--target={machine}-linux-gnu.{_OLDEST_GLIBC}"]
    command += sorted(source.name for source in SOURCES.glob("*.c"))
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch / machine))
    subprocess.run(command, cwd=SOURCES, env=os.environ | caches, check=True)
