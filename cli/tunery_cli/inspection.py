"""`tunery inspect`: a model's inputs, its operators, and whether it can be compiled."""

import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from tunery.arrays import describe_npz
from tunery.documents import InputTensor, JobRequest, Model, Samples
from tunery.errors import ShapeRequiredError, TuneryError, some
from tunery_cli.local_model import local_model
from tunery_cli.options import name_sole_input
from tunery_cli.summaries import input_table
from tunery_cli.tables import printable, table
from tunery_common.processes import end_with_parent
from tunery_compiler.coverage import Coverage, coverage_of
from tunery_compiler.frontend.source import Source
from tunery_formats.confinement import Confinement, confine
from tunery_formats.installed import importable
from tunery_formats.shapes import resolve_shape_sets


def inspect_files(
    files: Sequence[Path], sample_inputs: Path | None, request: JobRequest, as_json: bool
) -> None:
    samples = Samples(id="", inputs=describe_npz(sample_inputs)) if sample_inputs else None
    with local_model(files) as (model, source):
        try:
            shape_sets = resolve_shape_sets(model, name_sole_input(request, model), samples)
        except ShapeRequiredError:
            if any(request.shapes or ()):
                raise
            shape_sets = []
        coverage = _confined_coverage(replace(source, shape_sets=shape_sets))
    if as_json:
        fields = model.model_dump(exclude={"id"}) | coverage.model_dump()
        fields["shape_sets"] = [[spec.model_dump() for spec in inputs] for inputs in shape_sets]
        click.echo(json.dumps(fields, indent=2))
    else:
        tables = _tables(model, shape_sets, coverage)
        click.echo("\n\n".join([*tables, printable(_verdict(coverage))]))


def _confined_coverage(source: Source) -> Coverage:
    """In a fork, since this process has yet to remove the model's folder."""
    fork = multiprocessing.get_context("fork")
    confinement = Confinement(source.model.parent, software=list(importable()))
    with ProcessPoolExecutor(1, fork, _start_confined, (confinement,)) as child:
        try:
            return child.submit(coverage_of, source).result()
        except BrokenProcessPool as error:
            raise TuneryError("compiler_crashed", "The compiler crashed on the model.") from error


def _start_confined(confinement: Confinement) -> None:
    end_with_parent()
    confine(confinement)


def _tables(model: Model, shape_sets: list[list[InputTensor]], coverage: Coverage) -> list[str]:
    uses = ((o.name, str(o.nodes), "yes" if o.supported else "NO") for o in coverage.operators)
    declared = table(("INPUT", "TYPE"), ((spec.name, spec.describe()) for spec in model.inputs))
    taken = {spec.name for inputs in shape_sets for spec in inputs}
    weights = [spec.name for spec in model.optional_inputs or () if spec.name not in taken]
    remark = f"These stay weights, unless --shape or the samples name them: {some(weights)}."
    return [
        *(list(map(input_table, shape_sets)) or [declared]),
        *[printable(remark)] * bool(weights),
        table(("OUTPUT", "TYPE"), ((spec.name, spec.describe()) for spec in model.outputs)),
        table(("OPERATOR", "NODES", "SUPPORTED"), uses),
    ]


def _verdict(coverage: Coverage) -> str:
    if coverage.by_name_only:
        known = "knows every operator" if coverage.supported else "lacks some operators"
        return f"By their names, Tunery {known}. Give --shape for the full check."
    return coverage.problem or f"Tunery can compile it. It has {coverage.kernels} tunable kernels."
