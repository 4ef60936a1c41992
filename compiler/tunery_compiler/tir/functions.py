"""What whole TIR functions are marked with, and how one is kept to a single thread."""

from typing import Any

import tvm_ffi
from tvm import tirx

from tunery_compiler.target import Target
from tunery_compiler.tir.program import itemsize

SCHEDULED = "tunery.scheduled"  # Marks a function that needs all of TVM's lowering.
ON_GPU = "tunery.on_gpu"  # And one of those whose loops are a GPU's threads.
FEATURES = "tunery.features"  # Those of the CPU that a function's instructions need.


def within_threads(function: Any, target: Target) -> Any:
    """For one thread there must be no parallel loop, which would start a thread pool."""
    if target.threads > 1:
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _serial)))


def for_any_address(function: Any) -> Any:
    """TVM assumes 64-byte alignment, which would cost a copy of each array that NumPy has made."""
    parameters, views = list(function.params), []
    for number, old in enumerate(function.params):
        if tirx.buffer.is_buffer_var(old):
            parameters[number] = new = tirx.decl_buffer(
                old.shape, old.dtype, old.name, data_alignment=itemsize(str(old.dtype)), layout=None
            )
            views.append(tirx.DeclBuffer(old, data=new.data))
    body = tirx.SeqStmt([*views, function.body]) if views else function.body
    return tirx.PrimFunc(parameters, body, attrs=function.attrs)


def with_sizes_in_a_tensor(function: Any, count: int) -> Any:
    """Its last parameters, which are whole numbers, become the elements of one more tensor."""
    if not count:
        return function
    sizes, parameters = (
        tirx.decl_buffer([count], "int64", "sizes", layout=None),
        list(function.params),
    )
    reads = [tirx.Bind(v, tirx.BufferLoad(sizes, [n])) for n, v in enumerate(parameters[-count:])]
    body = tirx.SeqStmt([*reads, function.body])
    return tirx.PrimFunc([*parameters[:-count], sizes], body, attrs=function.attrs)


def _serial(loop: Any) -> Any:
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    return tirx.For(
        loop.loop_var,
        loop.min,
        loop.extent,
        tirx.ForKind.SERIAL,
        loop.body,
        annotations=loop.annotations,
        step=loop.step,
    )
