"""Takes a model from its files to its tasks."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from tunery.documents.manifest import Variant
from tunery.errors import ShapeRequiredError
from tunery_compiler.building.program import KernelCache, ProgramWriter
from tunery_compiler.cases import case_of
from tunery_compiler.frontend.loading import ModelGraph, load_graph
from tunery_compiler.frontend.source import Source, each_shape_set
from tunery_compiler.frontend.support import check_operators
from tunery_compiler.graph.passes import optimise
from tunery_compiler.target import Target
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.tasks import Structure, plan_subject, structure_of, tasks_of
from tunery_compiler.verification.reference import SAMPLE_OUTPUTS, Case
from tunery_formats.shapes import check_sample_type


def import_source(
    source: Source, target: Target, known: Sequence[Case] = (), cache: KernelCache | None = None
) -> ImportedModel:
    """All that can refuse the model, so that it comes before the budget is spent."""
    writer, cases, structure = ProgramWriter(target, cache), list[Case](), Structure()
    for single in each_shape_set(source):
        _check_sizes(single, target)
        model = _load(single, target)
        cases.append(known[len(cases)] if known else case_of(single, model.graph))
        if (accepted := cases[-1].source).inputs != single.inputs or accepted.data_shapes:
            model = _load(accepted, target)
        optimise(model.graph, target)
        structure += structure_of(model.graph)
        _check_sample_types(cases[-1], writer.add(model))
        del model
        gc.collect()  # The graph holds a copy of the weights, and has cycles.
    tasks = tasks_of(structure, target)
    subject = plan_subject(structure, tasks, target)
    limits = filter(None, (case.source.loop_limit for case in cases))
    longest = max(limits, key=lambda limit: limit.seconds, default=None)
    source = replace(source, shape_sets=[case.source.inputs for case in cases], loop_limit=longest)
    return ImportedModel(writer.finish(), tasks, subject, cases, source)


def _load(source: Source, target: Target) -> ModelGraph:
    model = load_graph(source, measures=not target.is_gpu)
    check_operators(model.graph)
    return model


def _check_sizes(source: Source, target: Target) -> None:
    for spec in source.inputs:
        if spec.is_open and target.is_gpu:
            cause = f"A GPU target needs fixed sizes, but {spec.name!r} is {spec.describe()}."
            raise ShapeRequiredError(cause, spec.name, spec.typical_shape)


def _check_sample_types(case: Case, variant: Variant) -> None:
    """MXNet's files do not say the outputs' types, so that submitting could not check them."""
    for output in variant.outputs if case.reference == SAMPLE_OUTPUTS else ():
        check_sample_type(output.name, case.expected[output.name].dtype.name, output.dtype)
