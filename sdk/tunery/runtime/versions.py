"""TVM's version, read without importing it."""

import functools
from importlib.metadata import version


@functools.cache
def tvm_version() -> str:
    return version("apache-tvm")
