"""The innermost step of a matrix product, for each number type and instruction set."""

from tunery_compiler.kernels.micro.floats import FLOAT16, FLOAT32
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload

# Of those for the same types, the fastest goes first.
MICROKERNELS = [
    FLOAT32,
    FLOAT16,
]


def microkernel_for(workload: Workload, target: Target) -> Microkernel | None:
    """The first that the target can run, or else a portable twin. None if none has the types."""
    signature = workload.signature
    types = signature.inputs[0].dtype, (signature.constants or signature.inputs)[-1].dtype
    fitting = [each for each in MICROKERNELS if (each.left, each.right) == types]
    runnable = (each for each in fitting if each.runs_on(target))
    return next(runnable, fitting[0].portable if fitting else None)
