"""Loops of nothing but multiply-adds or reads: the speeds that no product can beat on this core."""

from collections.abc import Callable
from typing import NamedTuple

from tunery.arrays import aligned_empty, on_huge_pages
from tunery_common import tvm_runtime
from tunery_common.hardware import Hardware, detect_hardware
from tunery_compiler.codegen.native import compile_objects, load_kernel
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.micro.floats import FLOAT32
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.target import Target
from tunery_compiler.tir.functions import FEATURES
from tunery_compiler.tir.lanes import resized
from tunery_compiler.tir.program import Expr, Program, Register, reinterpreted, splat
from tunery_compiler.workloads import Dense
from tunery_compiler.workloads.dtypes import BYTE, DTypes

_STEPS = 2_000_000
_CHAINS = 12  # Enough independent sums to hide the latency of each step.
_STREAMS, _STREAM = 4, 2**25 + 272  # A core reads a few streams faster than one.


class Loop(NamedTuple):
    run: Callable[[], object]
    operations: int


def fma_loop() -> Loop:
    return _loop(FLOAT32, Target(detect_hardware(), threads=1))


def integer_loop(hardware: Hardware) -> Loop:
    """With the fastest instruction for bytes, even if that can saturate."""
    dtypes, target = DTypes(inputs=BYTE, constants="int8", outputs="int32"), Target(hardware, 1)
    product = Dense(rows=1, depth=1, columns=1, dtypes=dtypes, small_weights=True)
    microkernel = microkernel_for(product, target)
    assert microkernel
    return _loop(microkernel, target)


def reading_loop() -> Loop:
    """Its operations are bytes, of far more memory than any cache holds."""
    program, target = Program(threaded=False), Target(detect_hardware(), threads=1)
    (values,), lanes = on_huge_pages([((_STREAMS, _STREAM), "float32")]), target.lanes
    values.fill(0)
    memory = program.parameter("values", values.shape)
    sums = [Register(program, splat(0, lanes)) for _ in range(_STREAMS)]
    with program.loop("vector", _STREAM // lanes) as vector:
        for n, total in enumerate(sums):
            total.set(total.get() + memory.load(n * _STREAM + vector * lanes, lanes))
    for n, total in enumerate(sums):
        memory.store(n * lanes, total.get())
    (code,) = compile_objects([program.finish("peak")], target)
    function, argument = load_kernel(code, "peak", target), tvm_runtime.ffi().from_dlpack(values)
    return Loop(lambda: function(argument), values.nbytes)


def _loop(microkernel: Microkernel, target: Target) -> Loop:
    program, lanes = Program(threaded=False), microkernel.rows * microkernel.lanes_on(target)
    values = aligned_empty(((_CHAINS + 1) * lanes,), microkernel.sums)
    values.fill(0)
    memory = program.parameter("values", values.shape, microkernel.sums)

    def side(sums: Expr, dtype: str) -> Expr:
        """The same bits. A step that read no sums would be moved out of the loop."""
        wanted = lanes // microkernel.rows * microkernel.depth_step
        return resized(reinterpreted(dtype, sums), wanted)

    right = program.let(side(memory.load(_CHAINS * lanes, lanes), microkernel.right))
    sums = [Register(program, memory.load(n * lanes, lanes)) for n in range(_CHAINS)]
    with program.loop("step", _STEPS):
        for total in sums:
            left = side(total.get(), microkernel.left)
            total.set(microkernel.multiply_add(program, left, right, total.get()))
    for n, total in enumerate(sums):
        memory.store(n * lanes, total.get())

    written = program.finish("peak").with_attr(FEATURES, " ".join(microkernel.features))
    (code,) = compile_objects([written], target)
    function = load_kernel(code, "peak", target)
    argument = tvm_runtime.ffi().from_dlpack(values)
    return Loop(lambda: function(argument), 2 * _STEPS * _CHAINS * lanes * microkernel.depth_step)
