"""Adds the report and the bundle to a verified artifact."""

from dataclasses import dataclass

from tunery.documents.manifest import BUNDLE, GRAPH, REPORT, Graph
from tunery_common.hardware import Hardware
from tunery_common.runtimes import RuntimeFiles, why_no_bundle
from tunery_compiler.building.manifest import ManifestWriter
from tunery_compiler.packing.bundle import write_bundle
from tunery_compiler.packing.report import ReportedJob, render_report


@dataclass(frozen=True)
class PackOptions:
    """What a service tells the compiler, so that it makes them."""

    model_name: str | None
    runtime: RuntimeFiles | None
    memory_cap: int
    job: ReportedJob | None = None


def pack(
    writer: ManifestWriter,
    hardware: Hardware,
    runtime: RuntimeFiles | None,
    job: ReportedJob | None = None,
) -> None:
    folder = writer.folder
    graph = Graph.model_validate_json((folder / GRAPH).read_bytes())
    if runtime is None:
        writer.add_warning(why_no_bundle(hardware))
    report = render_report(writer.manifest, graph, job)
    (folder / REPORT).write_text(report, "utf-8", "replace")
    writer.add_file(REPORT)
    (folder / BUNDLE).unlink(missing_ok=True)
    if runtime is not None:
        write_bundle(folder, writer.manifest, graph, runtime)
