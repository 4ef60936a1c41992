"""Follows the model's nodes through TVM's fusion, to say which of them each kernel call covers."""

from typing import Any

import tvm
from tvm import relax

from tunery_compiler.building.relax_import import MAIN, rebuilt

_CALL_TIR = tvm.ir.Op.get("relax.call_tir")
_CALL_BY_NAME = tvm.ir.Op.get("relax.call_dps_packed")


def mark_sources(function: Any, last_variables: list[str]) -> Any:
    """Give each call its node's number as a line number: spans alone survive fusion."""
    numbers = {name: number for number, name in enumerate(last_variables)}
    file, number = tvm.ir.SourceName("model"), None
    blocks = []
    for block in reversed(function.body.blocks):
        bindings = []
        for binding in reversed(block.bindings):
            number, call = numbers.get(binding.var.name, number), binding.value
            if number is not None and isinstance(call, relax.Call):
                span = tvm.ir.Span(file, number, number, 0, 0)
                marked = relax.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)
                if isinstance(binding, relax.VarBinding):
                    binding = relax.VarBinding(binding.var, marked)
            bindings.append(binding)
        blocks.append(type(block)(bindings[::-1]))
    return rebuilt(function, function.params, relax.SeqExpr(blocks[::-1], function.body.body))


def covered_nodes(grouped: Any, sources: list[list[str]]) -> list[list[str]]:
    """For each call, in a module whose fused groups are still Relax functions."""
    covered = []
    for call in _kernel_calls(grouped[MAIN]):
        is_group = isinstance(call.op, relax.GlobalVar)
        members = _kernel_calls(grouped[call.op]) if is_group else [call]
        names = (name for member in members if member.span for name in sources[member.span.line])
        covered.append(list(dict.fromkeys(names)))
    return covered


def kernel_names(fused: Any) -> list[str]:
    callees = [call.args[0] for call in _kernel_calls(fused[MAIN])]
    return [
        str(callee.name_hint if isinstance(callee, relax.GlobalVar) else callee.global_symbol)
        for callee in callees
    ]


def _kernel_calls(function: Any) -> list[Any]:
    values = (binding.value for block in function.body.blocks for binding in block.bindings)
    return [
        call
        for call in values
        if isinstance(call, relax.Call)
        and (isinstance(call.op, relax.GlobalVar) or call.op in (_CALL_TIR, _CALL_BY_NAME))
    ]
