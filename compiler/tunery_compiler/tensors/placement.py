"""Which of the kernels without a template a GPU runs. Its host runs the others, on copies."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunery.documents import Gpu
from tunery_compiler.tir.functions import SCHEDULED

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_EVERY_GPUS_TYPES = {"bool", "float32", *_INTEGERS}
_CUDAS_TYPES = {"float16", "float64", *_EVERY_GPUS_TYPES}


def suits_gpu(function: Any, gpu: Gpu) -> bool:
    if SCHEDULED not in function.attrs:  # Its steps depend on each other.
        return False
    parts: list[Any] = []
    tvm_ffi.structural_walk(function.body, ((tirx.Cast, tirx.FloatImm, tvm.ir.Call), parts.append))
    types = {str(each.dtype) for each in function.params} | {str(each.ty.dtype) for each in parts}
    if gpu.api == "cuda":
        return types <= _CUDAS_TYPES
    calls_libm = any(isinstance(each, tvm.ir.Call) and "extern" in each.op.name for each in parts)
    return types <= _EVERY_GPUS_TYPES and not calls_libm
