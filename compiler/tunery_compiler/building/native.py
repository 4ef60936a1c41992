"""Machine code from TIR, and a shared library from machine code."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
import ziglang
from tvm import tirx
from tvm.tirx import compilation_pipeline

from tunery import native
from tunery.errors import TuneryError, last_line
from tunery.hardware import allowed_cores
from tunery_compiler.building.without_libm import without_libm
from tunery_compiler.kernels.program import Program
from tunery_compiler.kernels.scheduled import SCHEDULED
from tunery_compiler.target import Target

# LLVM 22's loop vectoriser can assume that an index such as `i % 4` never wraps, and omit the test.
_FOR_REMAINDERS = {"cl-opt": ["-vectorize-loops:bool=0"]}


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


def compile_kernel(function: Any, target: Target, checked: bool = True) -> Any:
    return _compile([function], target.llvm, checked)


def _compile(functions: Sequence[Any], llvm: dict[str, Any], checked: bool = True) -> Any:
    module = tvm.IRModule({str(each.attrs["global_symbol"]): each for each in functions})
    if SCHEDULED in functions[0].attrs:
        # LLVM shares subexpressions too. TVM would move calls out of `without_libm`'s sight.
        with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
            return tirx.build(module, llvm, pipeline=_FOR_SCHEDULES)
    return tirx.build(module, llvm, pipeline=_FOR_TEMPLATES if checked else _FOR_TRIALS)


def compile_objects(functions: Sequence[Any], target: Target, checked: bool = True) -> list[bytes]:
    """An object file for each kernel, built on all cores."""
    with ThreadPoolExecutor(allowed_cores()) as pool:
        return list(pool.map(lambda f: _object(compile_kernel(f, target, checked)), functions))


def compile_defaults(functions: Sequence[Any], target: Target) -> list[bytes]:
    """Object files for the kernels without a template. On one core: LLVM's options are global."""
    groups: dict[tuple[bool, bool], list[Any]] = {}
    for each in functions:
        groups.setdefault((SCHEDULED in each.attrs, _takes_remainders(each)), []).append(each)
    return [
        _object(_compile(group, {**target.llvm, **(_FOR_REMAINDERS if is_risky else {})}))
        for (_, is_risky), group in groups.items()
    ]


def _takes_remainders(function: Any) -> bool:
    found: list[Any] = []
    tvm_ffi.structural_walk(function.body, ((tirx.FloorMod, tirx.Mod), found.append))
    return bool(found)


def _object(module: Any) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name)
        return Path(file.name).read_bytes()


def loadable(executable: Any, target: Target) -> Any:
    """A VM program that finds its kernels by name, in the library that it is exported to."""
    nothing = Program(threaded=False).finish("tunery_nothing")
    executable.import_module(compile_kernel(nothing, target))
    return executable


def export_library(program: Any, objects: Sequence[bytes], path: Path) -> None:
    with _as_files(objects) as files:
        program.export_library(str(path), fcompile=_link, addons=files)


def load_kernel(code: bytes, name: str) -> Any:
    """The function in one object file."""
    with _as_files([code]) as files:
        library = Path(files[0]).with_suffix(".so")
        _link(str(library), files)
        return native.open_library(library.read_bytes())[name]


@contextlib.contextmanager
def _as_files(objects: Sequence[bytes]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"kernel{number}.o") for number in range(len(objects))]
        for path, code in zip(paths, objects, strict=True):
            path.write_bytes(code)
        yield list(map(str, paths))


def _link(output: str, objects: list[str]) -> None:
    # LLD alone, with no C library: the process that loads the result has one.
    zig = Path(ziglang.__file__).with_name("zig")
    command = [str(zig), "ld.lld", "-shared", "--strip-debug", "-Bsymbolic-functions"]
    done = subprocess.run([*command, "-o", output, *objects], capture_output=True, text=True)
    if done.returncode:
        raise TuneryError("compiler_link_failed", f"Linking failed: {last_line(done.stderr)}")
