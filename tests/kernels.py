"""Single kernels, built for other vector units than this machine's and run on any data."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from tests.compiling import HOST
from tunery.arrays import aligned_copy
from tunery_common import tvm_runtime
from tunery_common.cpus import LEVELS
from tunery_compiler.codegen.native import compile_objects, load_kernel
from tunery_compiler.measuring.trial_data import KERNEL, trial_function
from tunery_compiler.target import Target

X86_LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


@dataclass(frozen=True)
class RunnableHere(Target):
    """Another level's tiles, in this machine's instructions: LLVM splits what is too wide."""

    @property
    def llvm(self):
        return HOST.llvm


def hardware(level, **changes):
    return HOST.hardware.model_copy(update={"level": level, **changes})


def at_level(level):
    """This machine as one of a lower level, with no extensions. None if it is not that high."""
    features = LEVELS[level].features
    is_reached = set(features) <= set(HOST.hardware.features)
    return hardware(level, features=features, extensions=()) if is_reached else None


def any_x86(draw, seed):
    threads = draw.choice([1, 2])
    # With a tiny cache, even small workloads are sliced and prefetched.
    machine = hardware(X86_LEVELS[seed % 3], l2_bytes=draw.choice([2**10, 2**20]))
    return RunnableHere(machine, threads)


def built(candidate):
    """A function of the inputs, the weights and the epilogue's operands."""
    work, target = candidate.template.workload, candidate.template.target
    (code,) = compile_objects([trial_function(candidate)], target)
    kernel = load_kernel(code, KERNEL, target)

    def run(inputs, weights=(), operands=()):
        output = np.full(work.output_shape, 12345, np.float32)
        arrays = list(
            map(aligned_copy, [*inputs, *map(candidate.pack, weights, count()), *operands, output])
        )
        tvm_runtime.use_threads(target.threads)
        kernel(*map(tvm_runtime.ffi().from_dlpack, arrays))
        return arrays[-1]

    return run
