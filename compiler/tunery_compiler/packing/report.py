"""Renders report.html, which needs no script and no other file."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tunery.documents import describe_shapes, open_sizes_of
from tunery.documents.manifest import Graph, Manifest
from tunery_common import accuracy_words
from tunery_common.quantities import in_digits
from tunery_common.verification_words import verification_facts
from tunery_compiler.packing.charts import plan_chart, tuning_chart


@dataclass(frozen=True)
class ReportedJob:
    id: str
    url: str | None  # That of its page. A command with no server has none.


def render_report(manifest: Manifest, graph: Graph, job: ReportedJob | None = None) -> str:
    findings, accuracy = manifest.findings, manifest.accuracy
    assert findings is not None
    nodes: dict[str, list[list[str]]] = defaultdict(list)  # For each kernel and call.
    for call in graph.variants[0].calls:
        nodes[call.kernel].append(call.nodes)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(digits=in_digits, shapes=describe_shapes, open_sizes=open_sizes_of)
    has_curve = findings.curve and findings.curve[0].kernels_ms
    return templates.get_template("report.html").render(
        **dict(manifest),
        job=job,
        date=datetime.now(UTC),
        checked=verification_facts(manifest.verification),
        variants=graph.variants,
        nodes=nodes,
        chart=tuning_chart(findings.curve) if has_curve else None,
        plans=plan_chart(accuracy) if accuracy and accuracy.plans else None,
        words=accuracy_words,
        theme=files("tunery_common").joinpath("theme.css").read_text(),
    )
