"""The one writer of an artifact's manifest."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from tunery.constants import VERSION
from tunery.digests import FileDigest
from tunery.documents import Accuracy, Speed, Verification
from tunery.documents.manifest import (
    GRAPH,
    LIBRARY,
    MANIFEST,
    PARAMS,
    RECORDS,
    Findings,
    Labels,
    Manifest,
    ManifestTarget,
)
from tunery_common.host_cpu import arm_hwcaps
from tunery_common.versions import compiler_version, tvm_version
from tunery_compiler.building.origin import Origin
from tunery_compiler.target import Target


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


class ManifestWriter:
    """Each change is saved at once, since later steps load the artifact by its manifest."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def start(
        cls, folder: Path, target: Target, used: Iterable[str], labels: Labels
    ) -> "ManifestWriter":
        """For the files that have just been built. Their kernels have `used` some CPU features."""
        writer = cls(folder, _manifest(folder, target, sorted({*target.hardware.features, *used})))
        writer.manifest.labels = labels
        writer._save()
        return writer

    def add_origin(self, origin: Origin) -> None:
        self.manifest.provenance, self.manifest.metadata = origin.provenance, origin.metadata
        self._save()

    def add_verification(
        self, verification: Verification, latency_ms: float | None, timed_at: dict[str, list[int]]
    ) -> None:
        self.manifest.verification = verification
        # Verified again, it keeps the latency that its ratios belong to.
        if latency_ms and not self.manifest.latency_ms:
            self.manifest.latency_ms, self.manifest.speed = latency_ms, Speed(input_shapes=timed_at)
        self._save()

    def add_findings(self, latency_ms: float | None, speed: Speed, findings: Findings) -> None:
        manifest = self.manifest
        manifest.latency_ms, manifest.speed, manifest.findings = latency_ms, speed, findings
        self._save()

    def add_accuracy(self, accuracy: Accuracy) -> None:
        self.manifest.accuracy = accuracy
        self._save()

    def add_warning(self, warning: str) -> None:
        if warning not in self.manifest.warnings:
            self.manifest.warnings.append(warning)
            self._save()

    def add_file(self, name: str) -> None:
        self.manifest.files[name] = FileDigest.of(self.folder / name)
        self._save()

    def _save(self) -> None:
        (self.folder / MANIFEST).write_text(self.manifest.model_dump_json(indent=1), "utf-8")


def _manifest(folder: Path, target: Target, features: list[str]) -> Manifest:
    hardware = target.hardware
    hwcap, hwcap2 = arm_hwcaps(features) if hardware.machine == "aarch64" else (None, None)
    return Manifest(
        files={name: FileDigest.of(folder / name) for name in (LIBRARY, PARAMS, GRAPH, RECORDS)},
        target=ManifestTarget(
            name=hardware.name,
            triple=hardware.triple,
            cpu=hardware.cpu,
            features=features,
            hwcap=hwcap,
            hwcap2=hwcap2,
            threads=target.threads,
            gpu=hardware.gpu,
            precision=target.precision,
        ),
        versions={
            "tunery": VERSION,
            "compiler": compiler_version(),
            "tvm": tvm_version(),
            "onnx": onnx.__version__,
        },
    )
