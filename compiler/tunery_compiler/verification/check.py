"""Judges what an artifact has answered, and writes the result into its manifest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunery.arrays import Array
from tunery.documents import Check, Verification
from tunery.errors import TuneryError
from tunery_compiler.building.artifact import read_manifest, write_manifest
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.measuring.execution import Performance
from tunery_compiler.verification.comparison import combined, compare
from tunery_compiler.verification.reference import Case
from tunery_compiler.verification.verdicts import Verdict, Verifier


def check_artifact(
    folder: Path,
    source: Source,
    cases: Sequence[Case],
    performance: Performance,
    report: Callable[[Verification], None],
    by_stand_in: bool = False,
) -> None:
    """There is a case for each set of shapes. A stand-in is the graph built for this machine."""
    manifest = read_manifest(folder)
    in_float16 = manifest.target.precision == "float16" and not by_stand_in
    pairs = zip(performance.outputs, cases, strict=True)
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
    if by_stand_in:
        manifest.verification = Verification(host_check=check)
    else:
        manifest.verification = Verification(**dict(check), device=performance.device)
        # Verified again, it keeps the latency that its ratios belong to.
        manifest.latency_ms = manifest.latency_ms or performance.latency_ms
    report(manifest.verification)
    if result.mismatch:
        subject = "The model, built for the worker's CPU," if by_stand_in else "The compiled model"
        against = _references([verdict for verdict in verdicts if verdict.comparison.mismatch])
        hint = "It agrees with ONNX Runtime, so check the sample outputs. "
        raise TuneryError(
            "verification_failed",
            f"{subject} disagrees with {against}: {result.mismatch}. "
            f"{hint * (check.onnxruntime_disagrees is False)}Nothing was published.",
        )
    write_manifest(folder, manifest)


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
