"""A loop of nothing but fused multiply-adds: the speed that no product can beat on this core."""

from collections.abc import Callable

from tunery.arrays import aligned_empty
from tunery.runtime import native
from tunery_common.hardware import detect_hardware
from tunery_compiler.codegen.native import compile_objects, load_kernel
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Program, Register

_STEPS = 2_000_000
_CHAINS = 12  # Enough independent sums to hide the latency of each step.


def fma_loop() -> tuple[Callable[[], object], int]:
    """The loop, and its floating-point operations."""
    target, program = Target(detect_hardware(), threads=1), Program(threaded=False)
    lanes = target.lanes
    values = aligned_empty(((_CHAINS + 1) * lanes,))
    values.fill(0.5)
    memory = program.parameter("values", values.shape)
    half = program.let(memory.load(_CHAINS * lanes, lanes))
    sums = [Register(program, memory.load(n * lanes, lanes)) for n in range(_CHAINS)]
    with program.loop("step", _STEPS):
        for total in sums:
            total.set(total.get() * half + half)
    for n, total in enumerate(sums):
        memory.store(n * lanes, total.get())

    (code,) = compile_objects([program.finish("peak")], target)
    function = load_kernel(code, "peak", target)
    argument = native.ffi().from_dlpack(values)
    return lambda: function(argument), 2 * _STEPS * _CHAINS * lanes
