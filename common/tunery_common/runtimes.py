"""Finds the runtime that goes into a target's bundles: TVM's libraries, headers and licences."""

import functools
import importlib.util
import json
import platform
from pathlib import Path

from tunery.errors import InputError
from tunery_common.hardware import Hardware
from tunery_common.targets import NamedTarget
from tunery_common.versions import tvm_version

RuntimeFiles = dict[str, Path]  # By their places in a runtime folder.

STAMP = "runtime.json"
CUDA_LIBRARY = "lib/libtvm_runtime_cuda.so"
_LIBRARIES = {
    "lib/libtvm_runtime.so": "tvm/lib",
    "lib/libtvm_ffi.so": "tvm_ffi/lib",
    CUDA_LIBRARY: "tvm/lib",
}
# A place in a runtime folder, and the files of TVM's two packages that go there.
_FROM_PACKAGES = [
    *(("lib", folder, Path(place).name) for place, folder in _LIBRARIES.items()),
    ("include", "tvm_ffi/include", "*/**/*.h"),
    ("licenses/tvm", "tvm", "LICENSE"),
    ("licenses/tvm", "tvm", "NOTICE"),
    ("licenses/tvm", "tvm/licenses", "*"),
    ("licenses/tvm-ffi", "apache_tvm_ffi-*.dist-info/licenses", "*"),
    ("licenses/libbacktrace", "tvm_ffi/3rdparty/libbacktrace", "LICENSE"),
]


def runtime_for(target: NamedTarget, home: Path) -> RuntimeFiles | None:
    """None if this machine has none. A folder that the operator has named must be sound."""
    hardware = target.hardware
    if named := target.setup.runtime:
        files = _in_folder(named, hardware)
    elif not is_published(hardware):
        return None
    elif hardware.machine == platform.machine():
        files = _installed()
    elif (folder := default_folder(hardware, home)).exists():
        files = _in_folder(folder, hardware)
    else:
        return None
    return {name: path for name, path in files.items() if name != CUDA_LIBRARY or hardware.gpu}


def is_published(hardware: Hardware) -> bool:
    """Whether TVM's packages have a runtime for it."""
    return hardware.triple.endswith("linux-gnu") and (
        not hardware.gpu or hardware.gpu.api == "cuda"
    )


def default_folder(hardware: Hardware, home: Path) -> Path:
    return home / "runtimes" / f"{hardware.triple}-{tvm_version()}"


def stamp(hardware: Hardware) -> dict[str, str]:
    return {"triple": hardware.triple, "tvm": tvm_version()}


def in_packages(sites: set[Path]) -> RuntimeFiles:
    """`sites` are where TVM's wheels are installed or unpacked."""
    return {
        f"{place}/{file.relative_to(folder)}": file
        for site in sites
        for place, folders, pattern in _FROM_PACKAGES
        for folder in site.glob(folders)
        for file in folder.glob(pattern)
    }


def why_no_bundle(hardware: Hardware) -> str:
    remedy = (
        f"The operator can run `tunery runtime {hardware.name}` there, and restart it"
        if is_published(hardware)
        else "TVM publishes none, so the operator must build one and name it in the targets file"
    )
    return f"There is no bundle, since the worker has no runtime for this target. {remedy}."


@functools.cache
def _installed() -> RuntimeFiles:
    specs = map(importlib.util.find_spec, ("tvm", "tvm_ffi"))
    return in_packages({Path(spec.origin).parents[1] for spec in specs if spec and spec.origin})


def _in_folder(folder: Path, hardware: Hardware) -> RuntimeFiles:
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    needs_cuda = hardware.gpu and is_published(hardware)
    needed = [STAMP, *(name for name in _LIBRARIES if name != CUDA_LIBRARY or needs_cuda)]
    problem = None
    if missing := [name for name in needed if name not in files]:
        problem = f"lacks {missing[0]}"
    elif _read(files[STAMP]) != stamp(hardware):
        problem = f"is another's: its {STAMP} is not {json.dumps(stamp(hardware))}"
    if problem:
        remedy = f" Fill it with `tunery runtime {hardware.name}`." * is_published(hardware)
        message = f"The runtime folder of target {hardware.name!r} ({folder}) {problem}.{remedy}"
        raise InputError("invalid_setting", message)
    return {
        name: path
        for name, path in files.items()
        if name.startswith(("lib/", "include/", "licenses/"))
    }


def _read(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
