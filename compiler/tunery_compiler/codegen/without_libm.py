"""Replaces libm's scalar functions in default kernels by arithmetic on whole vectors.

Requires vectorised TIR: TVM's vectoriser mishandles the bindings that this adds.
"""

import operator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunery_compiler.tir.lanes import across_lanes
from tunery_compiler.tir.program import Expr, Program, Register, cast
from tunery_compiler.tir.vector_math import LARGEST_ANGLE, VectorMath

_VECTOR_FUNCTIONS = {
    "tirx.exp": VectorMath.exp,
    "tirx.erf": VectorMath.erf,
    "tirx.log": VectorMath.log,
    "tirx.sigmoid": VectorMath.sigmoid,
    "tirx.tanh": VectorMath.tanh,
}
_PERIODIC = {"tirx.sin": VectorMath.sin, "tirx.cos": VectorMath.cos}


@tirx.transform.prim_func_pass(opt_level=0)
def without_libm(function: Any, _module: Any, _context: Any) -> Any:
    body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, _expand_store))
    return function.with_body(body)


def _expand_store(store: Any) -> Any:
    program, guards = Program(threaded=False), list[Any]()
    maths = VectorMath(program.let, program.hold)

    def expand(call: Any) -> Any:
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
        if name.endswith("if_then_else"):
            guards.append(call)
        elif str(call.ty.dtype).startswith("float32"):
            if name in _VECTOR_FUNCTIONS:
                return _VECTOR_FUNCTIONS[name](maths, call.args[0])
            if name in _PERIODIC:
                return _unless_huge(program, call, _PERIODIC[name](maths, call.args[0]))
        return call

    program.add(tvm_ffi.structural_map(store, (tvm.ir.Call, expand)))
    tvm_ffi.structural_walk(store, (tirx.Let, guards.append))
    # A value must not move ahead of a condition that guards it, or of a name that it uses.
    return store if guards else program.body()


def _unless_huge(program: Program, call: Expr, usual: Expr) -> Expr:
    """Only libm knows enough of pi for the largest angles."""
    result, is_huge = Register(program, usual), tirx.abs(call.args[0]) > LARGEST_ANGLE
    flags = program.hold(cast("int32", is_huge))
    with program.when(across_lanes(program, flags, operator.add) > 0):
        result.set(call)
    return program.let(result.get())
