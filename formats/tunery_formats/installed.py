"""Where this machine keeps the software that a confined process runs, apart from people's files."""

import contextlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunery_common import plugins

_PARTS_OF_A_PREFIX = ("bin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
_PARTS_OF_A_TOOLCHAIN = ("nvvm", "targets", "sysroot", "*-linux-*")
_MODULES = ("*.py", "*.so", "*.dist-info", "*.egg-info")
_SCRIPT_SIZE = 2**16
_SYSTEM = ("/usr/share", "/nix/store")
_IN_ETC = (
    "ld.so.cache ld.so.conf ld.so.conf.d ld.so.preload localtime mime.types os-release passwd "
    "group nsswitch.conf host.conf hosts resolv.conf gai.conf services ssl/openssl.cnf"
)


def libraries() -> Iterator[Path]:
    """Those of the system and of Python, and the rest of each package that has been imported."""
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}:
        yield from (Path(prefix, part) for part in _PARTS_OF_A_PREFIX)
    yield from map(Path, _SYSTEM)
    yield from (Path("/etc", name) for name in _IN_ETC.split())
    for listing in Path("/etc/ld.so.conf.d").glob("*.conf"):
        with contextlib.suppress(OSError):
            yield from map(Path, re.findall(r"^/\S+", listing.read_text(errors="replace"), re.M))
    for folder in _listed_in("LD_LIBRARY_PATH"):
        yield from _unless_personal(folder, "*.so*")
    for name, module in list(sys.modules.items()):
        if "." not in name:
            yield from map(Path, getattr(module, "__dict__", {}).get("__path__", ()))


def importable() -> Iterator[Path]:
    """The import path, and the plug-ins, which an editable installation may keep elsewhere."""
    for folder in map(Path, sys.path):
        yield from _unless_personal(folder, *_MODULES)
        if _is_personal(folder):
            yield from (file.parent for file in folder.glob("*/__init__.py"))
    groups = (plugins.installed(group) for group in (plugins.TUNERS, plugins.TEMPLATES))
    packages = {point.module.partition(".")[0] for group in groups for point in group.values()}
    for spec in filter(None, map(importlib.util.find_spec, packages)):
        yield from map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))


def toolchain(command: Sequence[str]) -> Iterator[Path]:
    """A program, the paths among its arguments, and whatever it may start from the PATH."""
    named = [found for word in command for found in re.findall(r"(?:^-\w|^|[=,])(/[^,]+)", word)]
    paths = [*filter(None, map(shutil.which, command)), *named]
    for path in paths:
        for each in (Path(path).absolute(), Path(os.path.realpath(path))):
            yield from _unless_personal(each)
            if os.path.isfile(each):  # noqa: PTH113 - `is_file` can raise.
                yield from _installed_with(each.parent)
        paths += _programs_in_script(path) - set(paths)
    for folder in _listed_in("PATH"):
        yield from _installed_with(Path(os.path.realpath(folder)))


def _programs_in_script(path: str) -> set[str]:
    """An `nvcc` or a linker is often a few lines that start the real one."""
    if shutil.which(path):
        with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
            if file.read(2) == "#!":
                return set(filter(shutil.which, re.findall(r"/[\w./+-]+", file.read(_SCRIPT_SIZE))))
    return set()


def _installed_with(programs: Path) -> Iterator[Path]:
    yield from _unless_personal(programs)
    if programs.name == "shims":  # Of pyenv and its like, which keep the real programs beside them.
        yield from _unless_personal(programs.parent)
    elif programs.name == "bin":
        for part in (*_PARTS_OF_A_PREFIX, *_PARTS_OF_A_TOOLCHAIN):
            with contextlib.suppress(OSError):
                yield from programs.parent.glob(part)


def _unless_personal(path: Path, *patterns: str) -> list[Path]:
    """Of a folder in which people keep their own files, only what matches."""
    return [each for p in patterns for each in path.glob(p)] if _is_personal(path) else [path]


def _is_personal(path: Path) -> bool:
    folder, home = Path(os.path.realpath(path)), Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
    others = (os.curdir, tempfile.gettempdir(), "/tmp", "/etc")
    return home.is_relative_to(folder) or str(folder) in map(os.path.realpath, others)


def _listed_in(variable: str) -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
