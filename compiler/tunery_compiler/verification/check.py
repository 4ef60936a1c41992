"""Judges what an artifact has answered, and writes the result into its manifest."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tunery.arrays import Array
from tunery.errors import TuneryError
from tunery.types import Check, Verification
from tunery_compiler.building.artifact import read_manifest, write_manifest
from tunery_compiler.verification.comparison import Comparison, combined, compare
from tunery_compiler.verification.performance import Performance
from tunery_compiler.verification.reference import Case
from tunery_compiler.verification.rounding import rounding_of


def check_artifact(
    folder: Path,
    cases: Sequence[Case],
    performance: Performance,
    report: Callable[[Verification], None],
    by_stand_in: bool = False,
) -> None:
    """There is a case for each set of shapes. A stand-in is the graph built for this machine."""
    manifest = read_manifest(folder)
    in_halves = manifest.target.precision == "float16" and not by_stand_in
    pairs = zip(performance.outputs, cases, strict=True)
    result = combined([compared(outputs, case, in_halves) for outputs, case in pairs])
    check = Check(
        status="failed" if result.mismatch else "passed",
        reference=" and ".join(dict.fromkeys(case.reference for case in cases)),
        inputs=max(case.origin for case in cases),  # Samples, if any has them.
        max_error=result.max_error,
        rounding_spread=result.spread or None,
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
        raise TuneryError(
            "verification_failed",
            f"{subject} disagrees with {check.reference}: {result.mismatch}. "
            "Nothing was published.",
        )
    write_manifest(folder, manifest)


def compared(outputs: Mapping[str, Array], case: Case, in_halves: bool) -> Comparison:
    if not (strict := compare(outputs, case.expected)).mismatch:
        return strict
    rounding = rounding_of(case)
    if in_halves:
        rounding = dataclasses.replace(rounding, through_halves=frozenset(case.expected))
    return compare(outputs, case.expected, rounding)
