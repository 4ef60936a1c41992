"""What the manifest says of the user's files and options."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tunery.constants import DEFAULT_MAX_ERROR
from tunery.digests import FileDigest
from tunery.documents import ModelMetadata, TuningOptions
from tunery.documents.provenance import BuildOptions, Provenance, SourceDigests
from tunery_compiler.frontend.source import Source
from tunery_compiler.target import Target
from tunery_formats.calibration.stored import calibration_id
from tunery_formats.mxnet.symbol import read_symbol
from tunery_formats.onnx_metadata import external_locations, metadata_of, read_outline
from tunery_formats.uploads import Upload


@dataclass(frozen=True)
class Origin:
    provenance: Provenance
    metadata: ModelMetadata


def origin_of(
    source: Source, target: Target, tuning: TuningOptions | None = None, force: bool = False
) -> Origin:
    """`source` is the user's, and not a conversion of it or a narrowed one."""
    options = BuildOptions(
        target=target.hardware.name,
        threads=target.threads,
        precision=target.precision,
        shapes=[{spec.name: spec.describe() for spec in inputs} for inputs in source.shape_sets],
        pin=FileDigest.of(source.pin).sha256 if source.pin else None,
        force=force,
        tuning=tuning.model_dump() if tuning else None,
    )
    if narrowing := source.narrowing:
        options.calibration = calibration_id(path.stem for path in narrowing.calibration.values())
        options.max_error = narrowing.max_error or DEFAULT_MAX_ERROR
        options.keep_float32 = list(narrowing.keep_float32)
    digests, metadata = (
        _of_mxnet(source.model, source.params) if source.params else _of_onnx(source.model)
    )
    return Origin(Provenance(source=digests, options=options), metadata)


def _of_onnx(path: Path) -> tuple[SourceDigests, ModelMetadata]:
    model = read_outline(path)
    weights = {name: FileDigest.of(path.parent / name).sha256 for name in external_locations(model)}
    digests = SourceDigests(format="onnx", sha256=FileDigest.of(path).sha256, weights=weights)
    return digests, metadata_of(model)


def _of_mxnet(symbol: Path, params: Path) -> tuple[SourceDigests, ModelMetadata]:
    """The service stores a symbol in one layout, so the library takes the digest of that too."""
    text = read_symbol(Upload(name=symbol.name, path=symbol)).text
    sha256, weights = hashlib.sha256(text.encode()).hexdigest(), FileDigest.of(params).sha256
    return SourceDigests(
        format="mxnet", sha256=sha256, weights={"params": weights}
    ), ModelMetadata()
