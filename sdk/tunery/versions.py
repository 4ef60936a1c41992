"""Versions of the installed parts, read without importing them."""

import functools
import hashlib
import importlib.util
from importlib.metadata import version
from pathlib import Path

from tunery import plugins

TUNERY_VERSION = version("tunery")


@functools.cache
def tvm_version() -> str:
    return version("apache-tvm")


@functools.cache
def compiler_version() -> str:
    """Changes with any line of the compiler, and with the outside templates that are installed.

    So the artifact cache cannot outlive a fix.
    """
    package = importlib.util.find_spec("tunery_compiler")
    assert package is not None and package.origin is not None
    digest = hashlib.sha256()
    for source in sorted(Path(package.origin).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    for point in plugins.installed(plugins.TEMPLATES).values():
        digest.update(f"{point.name} {point.value} {point.dist and point.dist.version}".encode())
    return f"{TUNERY_VERSION}+{digest.hexdigest()[:12]}.tvm{tvm_version()}"
