"""`tunery inspect DIR`: what an artifact takes and gives. It loads none of its code."""

import json
from pathlib import Path

import click

from tunery.documents.manifest import GRAPH, MANIFEST, Graph, Manifest
from tunery.errors import some
from tunery.runtime.model import read_document
from tunery_cli.summaries import input_table, labelled, latency_of, target_of
from tunery_cli.tables import table
from tunery_common.accuracy_words import PRECISION_WORDS, accuracy_facts


def inspect_artifact(folder: Path, as_json: bool) -> None:
    manifest = read_document(folder / MANIFEST, Manifest)
    variants = read_document(folder / GRAPH, Graph).variants
    if as_json:
        fields = variants[0].model_dump(include={"inputs", "outputs"})
        fields["shape_sets"] = [variant.model_dump()["inputs"] for variant in variants]
        fields |= manifest.model_dump(exclude={"format", "files", "findings"})
        click.echo(json.dumps(fields, indent=2))
        return
    outputs = ((spec.name, spec.describe()) for spec in variants[0].outputs)
    tables = [*(input_table(each.inputs) for each in variants), table(("OUTPUT", "TYPE"), outputs)]
    rows = [
        ("Target", target_of(manifest.target.name, manifest.target.threads)),
        ("Verified", "yes" if manifest.verification.status == "passed" else "no"),
    ]
    if provenance := manifest.provenance:
        rows.insert(0, ("Source", f"SHA-256 {provenance.source.sha256}"))
    rows += (("Note", note) for note in manifest.verification.notes)
    for name, labels in manifest.labels.items():
        rows.append(("Labels", f"{name}: {some(list(map(str, labels)))}"))
    if manifest.latency_ms:
        rows.append(("Latency", latency_of(manifest.latency_ms, manifest.speed)))
    if accuracy := manifest.accuracy:
        rows += accuracy_facts(accuracy)
        layers = [(n.name, n.operator, PRECISION_WORDS[n.precision]) for n in accuracy.layers]
        tables += [table(("LAYER", "OPERATOR", "PRECISION"), layers)] * bool(layers)
    click.echo("\n\n".join([*tables, labelled(rows)]))
