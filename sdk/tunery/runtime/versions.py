"""The versions of TVM's packages, read without importing them."""

import functools
from importlib.metadata import version


@functools.cache
def tvm_version() -> str:
    return version("apache-tvm")


def ffi_version() -> str:
    return version("apache-tvm-ffi")
