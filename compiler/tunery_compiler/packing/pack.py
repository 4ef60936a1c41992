"""Adds the report and the bundle to a verified artifact."""

from dataclasses import dataclass
from pathlib import Path

from tunery.digests import FileDigest
from tunery.documents.manifest import BUNDLE, GRAPH, REPORT, Graph
from tunery.hardware.machine import Hardware
from tunery_common.runtimes import RuntimeFiles, why_no_bundle
from tunery_compiler.building.artifact import read_manifest, write_manifest
from tunery_compiler.packing.bundle import write_bundle
from tunery_compiler.packing.report import render_report


@dataclass(frozen=True)
class Parcel:
    """What a service tells the compiler, so that it makes them."""

    model_name: str | None
    runtime: RuntimeFiles | None
    memory_cap: int


def pack(folder: Path, hardware: Hardware, runtime: RuntimeFiles | None) -> None:
    manifest = read_manifest(folder)
    graph = Graph.model_validate_json((folder / GRAPH).read_bytes())
    if runtime is None and why_no_bundle(hardware) not in manifest.warnings:
        manifest.warnings.append(why_no_bundle(hardware))
    (folder / REPORT).write_text(render_report(manifest, graph), "utf-8", "replace")
    manifest.files[REPORT] = FileDigest.of(folder / REPORT)
    write_manifest(folder, manifest)
    (folder / BUNDLE).unlink(missing_ok=True)
    if runtime is not None:
        write_bundle(folder, manifest, graph, runtime)
