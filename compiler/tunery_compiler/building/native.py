"""Machine code from TIR, and a shared library from machine code."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import ziglang
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from tunery.errors import TuneryError, last_line
from tunery_compiler.building.without_libm import without_libm
from tunery_compiler.kernels.program import Program
from tunery_compiler.target import Target


def _pipeline(name: str, *passes: Any) -> str:
    finishers = (
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )
    tirx.register_tir_pipeline(name, lambda: (tvm.transform.Sequential(list(passes)), *finishers))
    return name


# Templates write their loops as they shall run, and need none of TVM's transformations.
_FOR_TEMPLATES = _pipeline(
    "tunery.templates", tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()
)
_FOR_DEFAULTS = _pipeline("tunery.defaults", tirx.get_tir_pipeline("s_tir")[0], without_libm)


def compile_kernels(functions: Mapping[str, Any], target: Target) -> Any:
    return tirx.build(tvm.IRModule(dict(functions)), target.llvm, pipeline=_FOR_TEMPLATES)


def compile_program(module: Any, target: Target) -> Any:
    """A lowered Relax module. The kernels that it calls by name can be imported into it later."""
    if not any(isinstance(function, tirx.PrimFunc) for function in module.functions.values()):
        # TVM would stand in an empty C file, and then need a C compiler.
        module["tunery_nothing"] = Program(threaded=False).finish("tunery_nothing")
    # LLVM shares subexpressions too. TVM would move calls out of `without_libm`'s sight.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        llvm = tvm.target.Target(target.llvm)
        return relax.build(module, llvm, relax_pipeline=None, tir_pipeline=_FOR_DEFAULTS).mod


def export_library(module: Any, path: Path) -> None:
    module.export_library(str(path), fcompile=_link)


def _link(output: str, objects: list[str]) -> None:
    # LLD alone, with no C library: the process that loads the result has one.
    zig = Path(ziglang.__file__).with_name("zig")
    command = [str(zig), "ld.lld", "-shared", "--strip-debug", "-Bsymbolic-functions"]
    done = subprocess.run([*command, "-o", output, *objects], capture_output=True, text=True)
    if done.returncode:
        raise TuneryError("compiler_link_failed", f"Linking failed: {last_line(done.stderr)}")
