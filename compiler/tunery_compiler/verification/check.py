"""Judges what an artifact has answered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunery.arrays import Array
from tunery.documents import Check
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.verification.comparison import combined, compare
from tunery_compiler.verification.reference import Case
from tunery_compiler.verification.verdicts import Verdict, Verifier


def check_outputs(
    answers: Sequence[Mapping[str, Array]], source: Source, cases: Sequence[Case], in_float16: bool
) -> tuple[Check, str | None]:
    """There is a case for each set of shapes. A failure comes with what to say of the model."""
    pairs = zip(answers, cases, strict=True)
    verdicts = [_judged(outputs, case, source, in_float16) for outputs, case in pairs]
    result = combined([verdict.comparison for verdict in verdicts])
    expected = [pair for case in cases for pair in case.expected.items()]
    has_values = any((~np.isnan(array)).any() for _, array in expected)
    check = Check(
        status="failed" if result.mismatch else "passed" if has_values else "not_run",
        reference=_references(verdicts),
        inputs=max(case.origin for case in cases),  # Samples, if any has them.
        max_error=result.max_error if has_values else None,
        rounding_spread=result.spread or None,
        empty_outputs=list(dict.fromkeys(name for name, array in expected if not array.size)),
        onnxruntime_disagrees=_onnxruntime_disagrees(verdicts) if result.mismatch else None,
    )
    if not result.mismatch:
        return check, None
    against = _references([verdict for verdict in verdicts if verdict.comparison.mismatch])
    hint = " It agrees with ONNX Runtime, so check the sample outputs."
    is_users_fault = check.onnxruntime_disagrees is False
    return check, f"disagrees with {against}: {result.mismatch}.{hint * is_users_fault}"


def _judged(outputs: Mapping[str, Array], case: Case, source: Source, in_float16: bool) -> Verdict:
    if not case.source.is_converted:
        return Verifier(case, in_float16).judge(outputs)
    if not (comparison := compare(outputs, case.expected)).mismatch:
        return Verdict(comparison, case.reference)
    # The conversion that the case was made from is gone.
    with as_onnx(replace(case.source, model=source.model, params=source.params)) as converted:
        return Verifier(replace(case, source=converted), in_float16).judge(outputs)


def _references(verdicts: Sequence[Verdict]) -> str:
    return " and ".join(dict.fromkeys(verdict.reference for verdict in verdicts))


def _onnxruntime_disagrees(verdicts: Sequence[Verdict]) -> bool | None:
    answers = {verdict.onnxruntime_disagrees for verdict in verdicts}
    return True if True in answers else None if None in answers else False
