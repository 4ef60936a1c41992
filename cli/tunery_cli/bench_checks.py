"""Whether the artifact that `tunery bench` is to race computes the model that it was given."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunery.arrays import Array
from tunery.digests import FileDigest
from tunery.documents.manifest import NARROWED, NARROWED_DATA
from tunery.errors import TuneryError
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.verification.reference import UNOPTIMISED, Case, onnxruntime_name
from tunery_compiler.verification.verdicts import Verifier

_UNRELATED = 1.0  # The error of an output of zeros.
_QUESTION = "Was it built from these files?"


@dataclass(frozen=True)
class Agreement:
    max_error: float | None  # From the model that it is to compute exactly, if that is at hand.
    narrowing_error: float | None = None  # From the float32 model, if it was narrowed.
    limit: float | None = None


def check_artifact(directory: Path, outputs: Mapping[str, Array], case: Case) -> Agreement:
    """`case` is the given model's. It raises if the outputs are not that model's."""
    manifest = read_manifest(directory)
    if manifest.accuracy is None or manifest.accuracy.float32_reason:
        in_float16 = manifest.target.precision == "float16"
        return Agreement(_verified(outputs, case, in_float16, _QUESTION))
    # The limit holds over inputs like the calibration data, so one set may well exceed it.
    if not (error := _narrowing_error(outputs, case.expected)) < _UNRELATED:
        advice = " If so, give it real inputs with --inputs." * (case.origin == "generated")
        message = f"The artifact's outputs are unlike those of {case.reference}. {_QUESTION}"
        raise TuneryError("verification_failed", message + advice)
    max_error = None
    files = {n: digest for n, digest in manifest.files.items() if n in (NARROWED, NARROWED_DATA)}
    # A bundle has no narrowed model.
    if files and all(_holds(directory / name, digest) for name, digest in files.items()):
        source = replace(case.source, model=directory / NARROWED, is_narrowed=True)
        expected = next(replace(case, source=source).run())
        reference = onnxruntime_name(source, UNOPTIMISED)
        narrowed = replace(case, source=source, expected=expected, reference=reference)
        max_error = _verified(outputs, narrowed, False, "Compile it again with these as samples.")
    return Agreement(max_error, error, manifest.accuracy.limit)


def _verified(
    outputs: Mapping[str, Array], case: Case, in_float16: bool, remark: str
) -> float | None:
    comparison = Verifier(case, in_float16).judge(outputs).comparison
    if comparison.mismatch:
        message = f"The artifact disagrees with {case.reference}: {comparison.mismatch}."
        raise TuneryError("verification_failed", f"{message} {remark}")
    return comparison.max_error


def _narrowing_error(outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The worst float output's. Narrowing may change a size that depends on the data."""
    if outputs.keys() != expected.keys():
        return np.inf
    errors = [0.0]
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f" and wanted.shape == outputs[name].shape:
            ours, theirs = (
                a[np.isfinite(wanted)].astype("float64") for a in (outputs[name], wanted)
            )
            errors.append(float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)))
    return float(np.max(errors))


def _holds(path: Path, digest: FileDigest) -> bool:
    return path.is_file() and FileDigest.of(path) == digest
