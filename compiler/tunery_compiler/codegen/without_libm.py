"""Replaces libm's scalar functions in default kernels by arithmetic on whole vectors.

Requires vectorised TIR: TVM's vectoriser mishandles the bindings that this adds.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunery_compiler.tir.program import Program
from tunery_compiler.tir.vector_math import VectorMath

_VECTOR_FUNCTIONS = {
    "tirx.exp": VectorMath.exp,
    "tirx.erf": VectorMath.erf,
    "tirx.sigmoid": VectorMath.sigmoid,
    "tirx.tanh": VectorMath.tanh,
}


@tirx.transform.prim_func_pass(opt_level=0)
def without_libm(function: Any, _module: Any, _context: Any) -> Any:
    body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, _expand_store))
    return function.with_body(body)


def _expand_store(store: Any) -> Any:
    program, guards = Program(threaded=False), list[Any]()

    def expand(call: Any) -> Any:
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
        if name.endswith("if_then_else"):
            guards.append(call)
        elif name in _VECTOR_FUNCTIONS and str(call.ty.dtype).startswith("float32"):
            return _VECTOR_FUNCTIONS[name](VectorMath(program.let, program.hold), call.args[0])
        return call

    program.add(tvm_ffi.structural_map(store, (tvm.ir.Call, expand)))
    tvm_ffi.structural_walk(store, (tirx.Let, guards.append))
    # A value must not move ahead of a condition that guards it, or of a name that it uses.
    return store if guards else program.body()
