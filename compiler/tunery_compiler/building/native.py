"""Machine code from TIR, and a shared library from machine code."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import ziglang
from tvm import tirx
from tvm.tirx import compilation_pipeline

from tunery.errors import TuneryError, last_line
from tunery_compiler.target import Target

_ALREADY_LOWERED = "tunery.already_lowered"

tirx.register_tir_pipeline(
    _ALREADY_LOWERED,
    lambda: (
        tvm.transform.Sequential([tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()]),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    ),
)


def compile_kernels(functions: Mapping[str, Any], target: Target) -> Any:
    """A module of templates' kernels, which need none of TVM's loop transformations."""
    return tirx.build(tvm.IRModule(dict(functions)), target.llvm, pipeline=_ALREADY_LOWERED)


def export_library(module: Any, path: Path) -> None:
    module.export_library(str(path), fcompile=_link)


def _link(output: str, objects: list[str]) -> None:
    # LLD alone, with no C library: the process that loads the result has one.
    zig = Path(ziglang.__file__).with_name("zig")
    command = [str(zig), "ld.lld", "-shared", "--strip-debug", "-Bsymbolic-functions"]
    done = subprocess.run([*command, "-o", output, *objects], capture_output=True, text=True)
    if done.returncode:
        raise TuneryError("compiler_link_failed", f"Linking failed: {last_line(done.stderr)}")
