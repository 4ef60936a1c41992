"""Judges the outputs for one set of inputs, and asks again before it fails them."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tunery.arrays import Array
from tunery.errors import InputError
from tunery_compiler.verification.comparison import Comparison, Rounding, compare
from tunery_compiler.verification.float64 import in_float64
from tunery_compiler.verification.reference import (
    IN_FLOAT64,
    SAMPLE_OUTPUTS,
    UNOPTIMISED,
    Case,
    onnxruntime_name,
    reference_case,
)
from tunery_compiler.verification.rounding import finer_roundings, for_many_outputs, rounding_of


@dataclass(frozen=True)
class Verdict:
    comparison: Comparison
    reference: str  # The one that decided.
    onnxruntime_disagrees: bool | None = False  # None if it cannot run the model.


class Verifier:
    """The case's file must still be there. It is read only for outputs that miss the plain rule."""

    def __init__(self, case: Case, in_float16: bool = False, magnifies: bool = False) -> None:
        """If the model is known to magnify rounding, that rule is tried first, to save time."""
        self._case, self._in_float16, self._magnifies = case, in_float16, magnifies
        (self._finer,) = itertools.tee(finer_roundings(case, in_float16), 1)  # It keeps its items.

    def judge(self, outputs: Mapping[str, Array]) -> Verdict:
        case = self._case
        if not (comparison := compare(outputs, case.expected)).mismatch:
            return Verdict(comparison, case.reference)
        if self._magnifies:
            comparison = self._as_magnified(outputs, case, None)
            if comparison.is_beyond_cap or not comparison.mismatch:
                return Verdict(comparison, case.reference, comparison.is_beyond_cap)
        if case.reference != SAMPLE_OUTPUTS:
            return self._against_onnxruntime(outputs, case)
        if not (
            comparison := self._as_magnified(outputs, case, self._rounding_for(outputs, case))
        ).mismatch:
            return Verdict(comparison, case.reference)
        # The user's outputs are not overruled. But it matters whose fault the failure is.
        try:
            own = reference_case(replace(case.source, sample_outputs=None))
        except InputError:
            return Verdict(comparison, case.reference, onnxruntime_disagrees=None)
        disagrees = self._against_onnxruntime(outputs, own).onnxruntime_disagrees
        return Verdict(comparison, case.reference, disagrees)

    def _against_onnxruntime(self, outputs: Mapping[str, Array], case: Case) -> Verdict:
        if not (
            first := compare(outputs, case.expected, self._rounding_for(outputs, case))
        ).mismatch:
            return Verdict(first, case.reference)
        if self._second_opinion:
            manner, expected = self._second_opinion
            if not (second := compare(outputs, expected, self._rounding)).mismatch:
                return Verdict(second, onnxruntime_name(case.source, manner))
        last = self._as_magnified(outputs, case, self._rounding)
        return Verdict(last, case.reference, onnxruntime_disagrees=bool(last.mismatch))

    def _as_magnified(
        self, outputs: Mapping[str, Array], case: Case, known: Rounding | None
    ) -> Comparison:
        """More runs can only widen the spread, so it stops at the first that is enough."""
        comparison, runs = compare(outputs, case.expected, known), copy.copy(self._finer)
        while comparison.mismatch and comparison.max_error and (finer := next(runs, None)):
            rounding = replace(known or finer, fine_moves=finer.fine_moves)
            comparison = compare(outputs, case.expected, rounding)
            if comparison.is_beyond_cap:
                break
        return comparison

    def _rounding_for(self, outputs: Mapping[str, Array], case: Case) -> Rounding:
        is_enough = not compare(outputs, case.expected, self._rounding).mismatch
        return self._rounding if is_enough else self._wider_rounding

    @cached_property
    def _wider_rounding(self) -> Rounding:
        return for_many_outputs(self._rounding, self._case, self._in_float16)

    @cached_property
    def _rounding(self) -> Rounding:
        return rounding_of(self._case, self._in_float16)

    @cached_property
    def _second_opinion(self) -> tuple[str, dict[str, Array]] | None:
        """Only the most exact that can be had: each further one is a chance for a wrong result."""
        path, inputs = self._case.source.model, self._case.inputs
        with contextlib.suppress(Exception):
            return IN_FLOAT64, next(self._case.run(in_float64(path, inputs)))
        with contextlib.suppress(Exception):
            return UNOPTIMISED, next(self._case.run())
        return None
