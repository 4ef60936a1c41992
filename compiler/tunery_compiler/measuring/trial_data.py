"""What a candidate is tried on."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from tunery.arrays import Array, aligned_copy, aligned_empty
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import quantised_trials
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.workloads import BlockDense, Workload
from tunery_compiler.workloads.dtypes import BYTE
from tunery_compiler.workloads.samples import Sample, samples_of, sized
from tunery_compiler.workloads.signature import Arguments, TensorType, fixed

KERNEL = "kernel"  # The name of a trial's function.

_MOST_DIGITS = 4  # One more than a whole model must have right.


class TrialData:
    """Random arguments for a workload, with the right answer. By default at typical sizes."""

    def __init__(
        self, workload: Workload, sample: Sample | None = None, weights: tuple[Array, ...] = ()
    ) -> None:
        self.sample = sample or Sample(samples_of(workload)[0].sizes, weight=1)
        workload = sized(workload, self.sample.sizes)
        random, signature = np.random.default_rng(0), workload.signature

        def stored(values: Array, tensor: TensorType) -> Array:
            return aligned_copy(values.astype(tensor.dtype, copy=False))

        def drawn(tensor: TensorType, spread: float) -> Array:
            if _is_integer(tensor.dtype):
                low = 0 if tensor.dtype.startswith("u") else -128  # 8 bits, which sums can hold.
                return stored(random.integers(low, low + 256, fixed(tensor.shape)), tensor)
            return stored(random.standard_normal(fixed(tensor.shape), np.float32) * spread, tensor)

        def constant(tensor: TensorType) -> Array:
            if isinstance(workload, BlockDense):
                return stored(quantised_trials.blocks(workload, random), tensor)
            if workload.multiplies_integers:
                return stored(quantised_trials.weights(workload, random), tensor)
            return drawn(tensor, 1 / math.sqrt(math.prod(fixed(tensor.shape[:-1]))))

        def operand(tensor: TensorType) -> Array:
            if _is_integer(tensor.dtype):
                return drawn(tensor, 1)
            # Away from zero, because it may be a divisor.
            return stored(random.random(fixed(tensor.shape), np.float32) + 0.5, tensor)

        spreads = itertools.chain(workload.input_spreads, itertools.repeat(1))
        self.arrays = Arguments(
            inputs=tuple(map(drawn, signature.inputs, spreads)),
            constants=weights or tuple(map(constant, signature.constants)),
            operands=tuple(map(operand, signature.operands)),
            outputs=tuple(aligned_empty(fixed(t.shape), t.dtype) for t in signature.outputs),
        )
        if workload.rounds == "rows":
            quantised_trials.keep_from_ties(random, *self.arrays.inputs)
        if isinstance(workload, BlockDense) and workload.rounds:
            quantised_trials.keep_blocks_from_ties(random, self.arrays.inputs[0], workload.block)
        result, epilogue = workload.result(self._widened()), workload.epilogue
        if workload.is_quantised:
            quantised_trials.fit_operands(epilogue, result, self.arrays.operands)
        operands = self._widened().operands
        self.expected = (epilogue.on_arrays(result, operands),)
        self._is_sure = ~quantised_trials.near_ties(epilogue, result, operands)
        self._allowed = [
            _tolerance(tensor.dtype) * np.abs(expected).max()
            for tensor, expected in zip(signature.outputs, self.expected, strict=True)
        ]

    def packed_for(self, candidate: Candidate) -> tuple[Array, ...]:
        constants = enumerate(self.arrays.constants)
        return tuple(aligned_copy(candidate.pack(each, position)) for position, each in constants)

    def spoil_outputs(self) -> None:
        """So that an element left unwritten shows."""
        for output in self.arrays.outputs:
            output.fill(np.iinfo(output.dtype).min if _is_integer(output.dtype.name) else np.nan)

    def check(self, outputs: Iterable[Array]) -> None:
        for output, expected, allowed in zip(outputs, self.expected, self._allowed, strict=True):
            # As a byte, an int8 has the value that the epilogue gives.
            errors = np.abs((output.view(BYTE) if output.itemsize == 1 else output) - expected)
            if not (error := errors.max(initial=0, where=self._is_sure)) <= allowed:
                raise CallFailed("wrong", f"Its output is off by {error:.3g}.")

    def _widened(self) -> Arguments[Array]:
        return replace(self.arrays, outputs=()).map(_widened)


def trial_cases(workload: Workload) -> list[TrialData]:
    """One for each of its samples, the typical first. They share their weights."""
    usual, *others = samples_of(workload)
    first = TrialData(workload, usual)
    return [first, *(TrialData(workload, each, first.arrays.constants) for each in others)]


def trial_function(candidate: Candidate) -> Any:
    signature = candidate.template.workload.signature
    packed = (
        candidate.pack(np.zeros(fixed(each.shape), each.dtype), position)
        for position, each in enumerate(signature.constants)
    )
    return candidate.function(KERNEL, signature.with_constants(map(TensorType.of, packed)))


def _is_integer(dtype: str) -> bool:
    return np.issubdtype(dtype, np.integer)


def _widened(array: Array) -> Array:
    """Float64 holds sums of integers exactly."""
    return array.astype(np.float64 if _is_integer(array.dtype.name) else np.float32, copy=False)


def _tolerance(dtype: str) -> float:
    """As a share of the largest expected magnitude: 1e-4 for float32, and 1e-3 for float16."""
    return 0 if _is_integer(dtype) else 10.0 ** -min(ml_dtypes.finfo(dtype).precision, _MOST_DIGITS)
