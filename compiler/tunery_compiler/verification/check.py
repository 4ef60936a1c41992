"""Verifies the files of an artifact, and writes the result into its manifest."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tunery.arrays import Array
from tunery.cores import Cores
from tunery.errors import TuneryError
from tunery.manifest import MANIFEST, Manifest
from tunery.runtime import CompiledModel, load
from tunery.types import Verification
from tunery_compiler.building.artifact import write_manifest
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.reference import Case

_TIMING_S, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50


def check_artifact(
    folder: Path, case: Case, cores: Cores, report: Callable[[Verification], None]
) -> None:
    model = load(folder)
    result = compare(model.run(case.inputs), case.expected)
    verification = Verification(
        status="failed" if result.mismatch else "passed",
        reference=case.reference,
        inputs=case.origin,
        max_error=result.max_error,
    )
    report(verification)
    if result.mismatch:
        raise TuneryError(
            "verification_failed",
            f"The compiled model disagrees with {case.reference}: {result.mismatch}. "
            "Nothing was published.",
        )
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    with cores.held():
        manifest.verification, manifest.latency_ms = verification, _latency_ms(model, case.inputs)
    write_manifest(folder, manifest)


def _latency_ms(model: CompiledModel, inputs: Mapping[str, Array]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (sum(times) < _TIMING_S and len(times) < _MOST_RUNS):
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 4)
