"""`tunery inspect`: a model's inputs, its operators, and whether it can be compiled."""

import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from tunery.documents import JobRequest, Model
from tunery.errors import InputError, TuneryError
from tunery_cli.local_model import local_model
from tunery_cli.options import name_sole_input
from tunery_cli.tables import printable, table
from tunery_common.processes import end_with_parent
from tunery_compiler.coverage import Coverage, coverage_of
from tunery_compiler.frontend.source import Source
from tunery_formats.confinement import Confinement, confine
from tunery_formats.installed import importable
from tunery_formats.shapes import resolve_shape_sets


def inspect_files(files: Sequence[Path], request: JobRequest, as_json: bool) -> None:
    with local_model(files) as (model, source):
        try:
            shape_sets = resolve_shape_sets(model, name_sole_input(request, model), None)
        except InputError as error:
            if error.code != "shape_required" or any(request.shapes or ()):
                raise
            shape_sets = []
        coverage = _confined_coverage(replace(source, shape_sets=shape_sets))
    if as_json:
        click.echo(json.dumps(model.model_dump(exclude={"id"}) | coverage.model_dump(), indent=2))
    else:
        click.echo("\n\n".join([*_tables(model, coverage), printable(_verdict(coverage))]))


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


def _tables(model: Model, coverage: Coverage) -> list[str]:
    uses = ((o.name, str(o.nodes), "yes" if o.supported else "NO") for o in coverage.operators)
    return [
        table(("INPUT", "TYPE"), ((spec.name, spec.describe()) for spec in model.inputs)),
        table(("OUTPUT", "TYPE"), ((spec.name, spec.describe()) for spec in model.outputs)),
        table(("OPERATOR", "NODES", "SUPPORTED"), uses),
    ]


def _verdict(coverage: Coverage) -> str:
    if coverage.by_name_only:
        known = "knows every operator" if coverage.supported else "lacks some operators"
        return f"By their names, Tunery {known}. Give --shape for the full check."
    return coverage.problem or f"Tunery can compile it. It has {coverage.kernels} tunable kernels."
