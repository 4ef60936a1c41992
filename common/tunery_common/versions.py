"""The versions of the installed compiler, of TVM and of its FFI, read without importing them."""

import functools
import hashlib
import importlib.util
from importlib.metadata import version
from pathlib import Path

from tunery.constants import VERSION
from tunery_common import plugins

_SOURCES = (".py", ".c", ".cc", ".h", ".css", ".html", ".jinja")


@functools.cache
def tvm_version() -> str:
    return version("apache-tvm")


def ffi_version() -> str:
    return version("apache-tvm-ffi")


@functools.cache
def compiler_version() -> str:
    """Changes with any line of the compiler, the converters or the runtime, and with plug-ins.

    So the artifact cache cannot outlive a fix.
    """
    digest = hashlib.sha256()
    for name in ("tunery_compiler", "tunery_formats", "tunery.native"):
        package = importlib.util.find_spec(name)
        assert package is not None and package.origin is not None
        for source in sorted(Path(package.origin).parent.rglob("*")):
            digest.update(source.read_bytes() if source.suffix in _SOURCES else b"")
    for point in plugins.installed(plugins.TEMPLATES).values():
        digest.update(f"{point.name} {point.value} {point.dist and point.dist.version}".encode())
    return f"{VERSION}+{digest.hexdigest()[:12]}.tvm{tvm_version()}"
