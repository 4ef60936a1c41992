"""What a candidate is tried on."""

import math
from typing import Any

import numpy as np

from tunery.arrays import Array, aligned_copy, aligned_empty
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.workloads import Shape, Workload

KERNEL = "kernel"  # The name of a trial's function.

# Of the largest expected magnitude: a tenth of what a whole model is allowed.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-3}


class Problem:
    """Random data for a workload, with the right answer."""

    def __init__(self, workload: Workload) -> None:
        random = np.random.default_rng(0)

        def stored(values: Array) -> Array:
            return aligned_copy(values.astype(workload.dtype, copy=False))

        def normal(shape: Shape, spread: float) -> Array:
            return stored(random.standard_normal(shape, np.float32) * spread)

        def widened(arrays: list[Array]) -> list[Array]:
            return [array.astype(np.float32, copy=False) for array in arrays]

        self.inputs = list(map(normal, workload.input_shapes, workload.input_spreads))
        shape = workload.weight_shape
        self.weights = [normal(shape, 1 / math.sqrt(math.prod(shape[:-1])))] if shape else []
        # Away from zero, because an operand may be a divisor.
        self.operands = [
            stored(random.random(s, np.float32) + 0.5) for s in workload.operand_shapes
        ]
        given = widened([*self.inputs, *self.weights])
        self.expected = workload.reference(given, widened(self.operands))
        self.output = aligned_empty(workload.output_shape, workload.dtype)
        self._allowed = _TOLERANCES[workload.dtype] * np.abs(self.expected).max()

    def check(self, output: Array) -> None:
        if not (error := np.abs(output - self.expected).max()) <= self._allowed:
            raise CallFailed("wrong", f"Its output is off by {error:.3g}.")


def trial_function(candidate: Candidate) -> Any:
    work = candidate.template.workload
    weights = [np.zeros(work.weight_shape, work.dtype)] if work.weight_shape else []
    packed = [candidate.pack(each).shape for each in weights]
    shapes = [*work.input_shapes, *packed, *work.operand_shapes, work.output_shape]
    return candidate.function(KERNEL, shapes)
