"""Schedules a function for a GPU, by the first of DLight's rules that fits."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.dlight import gpu as rules

from tunery_compiler.target import Target

_REDUCED = tirx.IterVar.CommReduce


def by_rules(function: Any, preferred: Sequence[Any], target: Target) -> Any:
    function = function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, _unreduced)))
    # Its rules for Metal and Adreno ask for features that only some of those GPUs have.
    described = target.tvm if target.tvm["kind"] == "cuda" else "opencl"
    with tvm.target.Target(described) as gpu:
        for rule in preferred:
            with contextlib.suppress(Exception):  # Not all of them decline what they cannot do.
                if schedule := rule.apply(function, gpu, False):
                    _lower(schedule.mod, target)
                    return schedule.mod["main"]
        return rules.Fallback().apply(function, gpu, False).mod["main"]


def _unreduced(block: Any) -> Any:
    """A reduction of one term, as a plain value.

    DLight drops its axis but not its start, and would then apply the epilogue to both.
    """
    extents = [axis.dom.extent for axis in block.iter_vars if axis.iter_type == _REDUCED]
    has_one_term = all(isinstance(each, tirx.IntImm) and each.value == 1 for each in extents)
    if not (has_one_term and isinstance(block.init, tirx.BufferStore)):
        return block

    def started(load: Any) -> Any:
        return block.init.value if load.source.same_as(block.writes[0].source) else load

    body = tvm_ffi.structural_map(block.body, (tvm.ir.TensorLoad, started))
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body)


def _lower(module: Any, target: Target) -> None:
    """A rule can return a schedule that TVM then refuses."""
    bound = tirx.transform.BindTarget(tvm.target.Target(target.tvm))(module)
    tirx.get_tir_pipeline("s_tir")[0](bound)
