"""Verifies the files of an artifact, and writes the result into its manifest."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tunery.arrays import Array
from tunery.cores import Cores
from tunery.errors import TuneryError
from tunery.manifest import MANIFEST, Manifest
from tunery.runtime import CompiledModel, load
from tunery.types import Verification
from tunery_compiler.building.artifact import write_manifest
from tunery_compiler.verification.comparison import Comparison, combined, compare
from tunery_compiler.verification.reference import Case
from tunery_compiler.verification.rounding import rounding_of

_TIMING_S, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50


def check_artifact(
    folder: Path, cases: Sequence[Case], cores: Cores, report: Callable[[Verification], None]
) -> None:
    """There is a case for each set of shapes. The latency is that of the first."""
    model, results = load(folder), list[Comparison]()
    for case in cases:
        outputs = model.run(case.inputs)
        strict = compare(outputs, case.expected)
        results.append(
            compare(outputs, case.expected, rounding_of(case)) if strict.mismatch else strict
        )
    result = combined(results)
    verification = Verification(
        status="failed" if result.mismatch else "passed",
        reference=" and ".join(dict.fromkeys(case.reference for case in cases)),
        inputs=max(case.origin for case in cases),  # Samples, if any has them.
        max_error=result.max_error,
        rounding_spread=result.spread or None,
    )
    report(verification)
    if result.mismatch:
        raise TuneryError(
            "verification_failed",
            f"The compiled model disagrees with {verification.reference}: {result.mismatch}. "
            "Nothing was published.",
        )
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    with cores.held():
        manifest.latency_ms = _latency_ms(model, cases[0].inputs)
    manifest.verification = verification
    write_manifest(folder, manifest)


def _latency_ms(model: CompiledModel, inputs: Mapping[str, Array]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (sum(times) < _TIMING_S and len(times) < _MOST_RUNS):
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 4)
