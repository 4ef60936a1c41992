"""Machine code from TIR, and a shared library from machine code."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline

from tunery_common import tvm_runtime
from tunery_common.cpus import EXTENSIONS
from tunery_common.host_cpu import allowed_cores
from tunery_compiler.codegen.embedding import Embedded, embedding
from tunery_compiler.codegen.tools import compile_cuda, link
from tunery_compiler.codegen.without_libm import without_libm
from tunery_compiler.target import Target
from tunery_compiler.tir.functions import FEATURES, ON_GPU, SCHEDULED, for_any_address

# So that CUDA's kernels come as source also where there is a driver, and all workers build alike.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
# LLVM 22's loop vectoriser can assume that an index such as `i % 4` never wraps, and omit the test.
_FOR_REMAINDERS: dict[str, Any] = {"cl-opt": ["-vectorize-loops:bool=0"]}


def _pipeline(name: str, *passes: Any) -> str:
    finishers = (
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )
    tirx.register_tir_pipeline(name, lambda: (tvm.transform.Sequential(list(passes)), *finishers))
    return name


# Templates write their loops as they shall run, and need none of TVM's transformations.
_AS_WRITTEN = tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()
_FOR_TEMPLATES = _pipeline("tunery.templates", *_AS_WRITTEN)
# The checks of a kernel's arguments can take as long to build as the kernel.
_FOR_TRIALS = _pipeline("tunery.trials", *_AS_WRITTEN, tirx.transform.SkipAssert())
_FOR_SCHEDULES = _pipeline("tunery.schedules", tirx.get_tir_pipeline("s_tir")[0], without_libm)


@dataclass(frozen=True)
class ObjectFile:
    """For a GPU it only launches the `kernels`."""

    machine_code: bytes
    kernels: tuple[Embedded, ...] = ()


def compile_kernel(function: Any, target: Target, checked: bool = True) -> Any:
    """LLVM is told of no other extensions than the kernel's, so that it uses none by itself."""
    used = (name for name in str(function.attrs.get(FEATURES, "")).split() if name in EXTENSIONS)
    names = [f"+{EXTENSIONS[name].llvm}" for name in used]
    return _compile([function], target, checked, **({"mattr": names} if names else {}))


def _compile(
    functions: Sequence[Any], target: Target, checked: bool = True, **llvm_options: Any
) -> Any:
    if ON_GPU not in functions[0].attrs:
        functions = list(map(for_any_address, functions))
    module = tvm.IRModule({str(each.attrs["global_symbol"]): each for each in functions})
    llvm = target.llvm | llvm_options
    if ON_GPU in functions[0].attrs:
        return tirx.build(module, target.tvm, pipeline="s_tir")
    if SCHEDULED in functions[0].attrs:
        # LLVM shares subexpressions too. TVM would move calls out of `without_libm`'s sight.
        with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
            return tirx.build(module, llvm, pipeline=_FOR_SCHEDULES)
    return tirx.build(module, llvm, pipeline=_FOR_TEMPLATES if checked else _FOR_TRIALS)


def compile_objects(
    functions: Sequence[Any], target: Target, checked: bool = True
) -> list[ObjectFile]:
    """One for each kernel, built on all cores."""
    with ThreadPoolExecutor(allowed_cores()) as pool:
        return list(
            pool.map(lambda f: _code(compile_kernel(f, target, checked), target), functions)
        )


def compile_defaults(functions: Sequence[Any], target: Target) -> list[ObjectFile]:
    """The kernels without a template. On one core: LLVM's options are global."""
    groups: dict[tuple[bool, bool, bool], list[Any]] = {}
    for each in functions:
        is_risky = ON_GPU not in each.attrs and _takes_remainders(each)
        kind = ON_GPU in each.attrs, SCHEDULED in each.attrs, is_risky
        groups.setdefault(kind, []).append(each)
    return [
        _code(_compile(group, target, **(_FOR_REMAINDERS if is_risky else {})), target)
        for (*_, is_risky), group in groups.items()
    ]


def _takes_remainders(function: Any) -> bool:
    found: list[Any] = []
    tvm_ffi.structural_walk(function.body, ((tirx.FloorMod, tirx.Mod), found.append))
    return bool(found)


def _code(module: Any, target: Target) -> ObjectFile:
    kernels = []
    for imported in module.imports:
        kernels.append(Embedded.of(imported))
        if imported.kind == "cuda":
            source = imported.inspect_source()
            kernels[-1] = kernels[-1].compiled(source, compile_cuda(source, target))
    return ObjectFile(_object(module), tuple(kernels))


def _object(module: Any) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name)
        return Path(file.name).read_bytes()


def library(codes: Sequence[ObjectFile], target: Target, program: Embedded | None = None) -> bytes:
    """A shared library. A VM `program` in it finds the kernels by name."""
    objects = [code.machine_code for code in codes]
    kernels = [kernel for code in codes for kernel in code.kernels]
    if program or kernels:
        as_module = tvm.get_global_func("codegen.codegen_blob")
        llvm = str(tvm.target.Target(target.llvm))
        objects.append(_object(as_module(embedding(program, kernels), False, llvm, "")))
    return link(objects, target)


def load_kernel(code: ObjectFile, name: str, target: Target) -> Any:
    """The function in one object file, which must be for this machine."""
    return tvm_runtime.open_library(library([code], target))[name]
