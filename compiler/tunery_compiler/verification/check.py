"""Judges what an artifact has answered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunery.arrays import Array, shapes_of
from tunery.documents import Check
from tunery.documents.tensors import describe_shapes
from tunery.errors import InputError, quoted
from tunery_common.shape_sets import listed
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.verification.comparison import Comparison, combined, compare
from tunery_compiler.verification.reference import SAMPLE_OUTPUTS, Case
from tunery_compiler.verification.sizes import sizes_of
from tunery_compiler.verification.verdicts import Verdict, Verifier

Answer = Mapping[str, Array] | InputError  # The outputs, or the artifact's refusal.


def check_outputs(
    answers: Sequence[Answer], source: Source, cases: Sequence[Case], in_float16: bool
) -> tuple[Check, str | None]:
    """There is an answer for each size of each case. A failure comes with what to say of it."""
    verdicts, shapes, empty, has_values, rest = [], [], list[str](), False, iter(answers)
    left_out = list[str]()
    for typical in cases:
        magnifies = False
        sizes = zip(typical.at_every_size, rest, strict=False)
        compared = [(case, answer) for case, answer in sizes if _counts(case, answer, typical)]
        for case, answer in compared:
            verdict = _judged(answer, case, source, in_float16, magnifies)
            magnifies |= bool(verdict.comparison.magnified)
            if verdict.comparison.is_beyond_cap and case is not typical:
                left_out.append(describe_shapes(shapes_of(case.inputs)))
                continue
            verdicts.append(_with_shapes(verdict, case) if typical.others else verdict)
            shapes.append(shapes_of(case.inputs))
            has_values |= any((~np.isnan(array)).any() for array in case.expected.values())
        empty += (n for n in typical.expected if not any(c.expected[n].size for c, _ in compared))
    result = combined([verdict.comparison for verdict in verdicts])
    check = Check(
        status="failed" if result.mismatch else "passed" if has_values else "not_run",
        reference=_references(verdicts),
        inputs=max(case.origin for case in cases),  # Samples, if any has them.
        input_shapes=shapes,
        max_error=result.max_error if has_values else None,
        rounding_spread=result.spread or None,
        empty_outputs=list(dict.fromkeys(empty)),
        notes=[*_about_draws(cases), *_about_magnification(result, left_out)],
        onnxruntime_disagrees=_onnxruntime_disagrees(verdicts) if result.mismatch else None,
    )
    if not result.mismatch:
        return check, None
    against = _references([verdict for verdict in verdicts if verdict.comparison.mismatch])
    hint = " It agrees with ONNX Runtime, so check the sample outputs."
    if result.is_beyond_cap:
        advice = "Send sample inputs like those that it gets in use"
        return check, f"cannot be verified against {against}: {result.mismatch}. {advice}."
    is_users_fault = check.onnxruntime_disagrees is False
    return check, f"disagrees with {against}: {result.mismatch}.{hint * is_users_fault}"


def _about_draws(cases: Sequence[Case]) -> list[str]:
    every = [case for typical in cases for case in typical.at_every_size]
    notes = []
    if operators := sorted({name for case in every for name in case.random_operators}):
        if all(case.reference == SAMPLE_OUTPUTS and not case.unsampled for case in every):
            how = "It was compared with the sample outputs alone, which say nothing of its draws."
        else:
            how = "ONNX Runtime was given the draws that the artifact makes with seed 0."
        notes.append(f"The model is random ({', '.join(operators)}). {how}")
    if names := list(dict.fromkeys(name for case in every for name in case.unsampled)):
        notes.append(
            f"The sample outputs for {quoted(names)} come from other draws, so ONNX Runtime's "
            "took their place."
        )
    return notes


def _about_magnification(result: Comparison, left_out: Sequence[str]) -> list[str]:
    notes, matching = [], [each for each in result.magnified if not each.is_beyond_cap]
    for name in dict.fromkeys(each.output for each in matching):
        own = [each for each in matching if each.output == name]
        spread, error = max(m.largest_spread for m in own), max(m.largest_error for m in own)
        notes.append(
            f"Output {name!r} magnifies rounding, so it was judged by the reference's own spread. "
            f"Rounding alone moves it by up to {spread:.2%} of its largest value, and the artifact "
            f"differs by up to {error:.2%}. A smaller fault would not show."
        )
    if left_out:
        notes.append(
            f"Generated inputs at {'; '.join(left_out)} were left out: on them, rounding alone "
            "moves the reference too far for a check."
        )
    return notes


def _counts(case: Case, answer: Answer, typical: Case) -> bool:
    """An artifact may refuse a size of 0. Its refusal of the typical inputs is the job's error."""
    if not isinstance(answer, InputError):
        return True
    if case is typical:
        raise answer
    return 0 not in sizes_of(case.source.inputs, case.inputs).values()


def _with_shapes(verdict: Verdict, case: Case) -> Verdict:
    if not (mismatch := verdict.comparison.mismatch):
        return verdict
    mismatch = f"for {listed(case.inputs)}, {mismatch}"
    return replace(verdict, comparison=replace(verdict.comparison, mismatch=mismatch))


def _judged(
    outputs: Answer, case: Case, source: Source, in_float16: bool, magnifies: bool
) -> Verdict:
    if isinstance(outputs, InputError):
        cause = outputs.message.removesuffix(f" The model got {listed(case.inputs)}.").rstrip(".")
        return Verdict(Comparison(None, f"it refuses to run ({cause})"), case.reference, True)
    if not case.source.is_converted:
        return Verifier(case, in_float16, magnifies).judge(outputs)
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
